"""Tiny random vision-language models of both families, with the files that the real ones come with."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from transformers import AddedToken, AutoConfig, AutoModelForImageTextToText

from sapwood.trees.visibility import MARKUP
from tests.support import tiny

FAMILIES = ("idefics3", "qwen2_5_vl")  # SmolVLM-256M is an Idefics3
RELATIVES = {"smolvlm": "idefics3", "qwen2_vl": "qwen2_5_vl"}  # other classes, with the same tokens and processor
TILE, TILE_TOKENS = 32, 4  # of the tiny SmolVLM

PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
)
TEMPLATES = {
    "idefics3": (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
        "{% if m.content is string or m.content[0].type != 'image' %} {% endif %}"
        + PARTS.replace("IMAGE", "<image>")
        + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
    "qwen2_5_vl": tiny.CHATML.replace(
        "{{ m.content }}", PARTS.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    ),
}
CONTROLS = {
    "idefics3": [
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ],
    "qwen2_5_vl": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>"],
}
_PIXELS = {"do_convert_rgb": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSOR_FILES = {
    "idefics3": {
        "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": TILE_TOKENS},
        "preprocessor_config.json": {
            "processor_class": "Idefics3Processor",
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": True,
            "max_image_size": {"longest_edge": TILE},
            "size": {"longest_edge": 2 * TILE},
            "resample": 1,
            **_PIXELS,
        },
    },
    "qwen2_5_vl": {
        "preprocessor_config.json": {
            "processor_class": "Qwen2_5_VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "min_pixels": 4 * 28 * 28,
            "max_pixels": 16384 * 28 * 28,
            "patch_size": 14,
            "temporal_patch_size": 2,
            "merge_size": 2,
            **_PIXELS,
        }
    },
}


def make_tokenizer(family, markup=False):
    tokenizer = tiny.make_tokenizer(TEMPLATES[family])
    if family == "idefics3":
        tokenizer.add_special_tokens({"eos_token": "<end_of_utterance>"})
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in CONTROLS[family]])
    if markup:
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in MARKUP])
    return tokenizer


def make_model(family, seed=0, markup=False, tied=False, **text_overrides):
    """A stock model with eager attention, in evaluation mode."""
    model_type, family = family, RELATIVES.get(family, family)
    tokenizer = make_tokenizer(family, markup)
    number = tokenizer.convert_tokens_to_ids
    text = {**tiny.SMALL, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    text |= {"tie_word_embeddings": tied, **text_overrides}
    vision = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.2}
    if family == "idefics3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": TILE, "patch_size": 8}
        text.setdefault("model_type", "llama")
        own = {"scale_factor": 2, "image_token_id": number("<image>"), "pad_token_id": 0}
    else:
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": text["hidden_size"]}
        vision |= {"embed_dim": 16, "hidden_size": text["hidden_size"]} if model_type == "qwen2_vl" else {}
        vision |= {"fullatt_block_indexes": [1], "window_size": 56}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
        names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
        own = dict(zip(names, number(CONTROLS[family]), strict=False))
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied, **own)
    torch.manual_seed(seed)
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def save_model(folder, family, seed=0, markup=False, tied=False, **text_overrides):
    make_model(family, seed, markup, tied, **text_overrides).save_pretrained(folder)
    family = RELATIVES.get(family, family)
    make_tokenizer(family, markup).save_pretrained(folder)
    for name, content in PROCESSOR_FILES[family].items():
        (Path(folder) / name).write_text(json.dumps(content))
    return str(folder)


def picture(seed, size=(56, 84)):
    """Noise of this width and height."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


@cache
def folder_of(family, markup=False):
    """A saved model that tests share. Leave it unchanged."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix=f"tiny-{family}-"), ignore_errors=True)
    return save_model(folder, family, markup=markup)
