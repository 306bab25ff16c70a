"""Tiny random models of each family that is written as GGUF, with tokenizers of that family's kind."""

import json

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from tests.support.tiny import CHATML, SMALL, make_model

TEXTS = [
    "The red cat's 12345 kittens aren't here, and they'll be back in 2026.",
    "  two  spaces\tand a tab\n\nthen CamelCase/paths/x.py\r\nand MORE...   ",
    "naïve café: 東京 🌳 x=(a+b)*1000;",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
ROWS = 448  # more than any of the tokenizers has, as in a padded vocabulary
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s|"
PATTERNS = {
    "llama-bpe": TikTokenConverter("").pattern,
    "dbrx": TikTokenConverter("").pattern,
    "qwen2": PRETOKENIZE_REGEX,
    "tekken": _CASED % ("*", "+") + _CASED % ("+", "*") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
WITH_BOS = "{{ bos_token }}" + CHATML
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA = {"head_dim": 32, "tie_word_embeddings": True}
WINDOWED = {**GEMMA, "sliding_window": 5, "query_pre_attn_scalar": 20}
GEMMA3 = {**WINDOWED, "num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}
GRANITE = {"logits_scaling": 4.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
DENSE = {"num_local_experts": 0, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"}

# A model type, a kind of tokenizer and the config's values.
CASES = {
    "llama": ("llama", "smollm", {"tie_word_embeddings": True}),
    "llama-2": ("llama", "always", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "llama-3": ("llama", "llama-bpe", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "llama-yarn": ("llama", "gpt-2", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    "mistral": ("mistral", "first", {}),
    "mistral-nemo": ("mistral", "tekken", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen2-yarn": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32}),
    "qwen3-yarn": ("qwen3", "qwen2", {"head_dim": 32, "rope_parameters": YARN}),
    "gemma": ("gemma", "never", GEMMA),
    "gemma2": ("gemma2", "never", {**WINDOWED, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", "never", GEMMA3),
    "gemma3-vision": ("gemma3", "never", GEMMA3),
    "granite": ("granite", "smollm", GRANITE),
    "granite-4": (
        "granitemoehybrid",
        "dbrx",
        {**GRANITE, **DENSE, "shared_intermediate_size": 128, "mamba_n_heads": 4},
    ),
}


def byte_level(kind):
    # Merges that are learned with no splitting cross every boundary, so a wrong way to split shows in the ids.
    core = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=4)
    core.train_from_iterator(TEXTS, trainer)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in PATTERNS)]
    if kind in PATTERNS:
        steps.insert(0, pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated"))
    if kind == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return core


def sentencepiece(scheme):
    """`scheme` says where it puts a space. As in a converted one, every way to join a token ranks with that token."""
    learner = Tokenizer(models.BPE())
    learner.train_from_iterator([text.replace(" ", "▁") for text in TEXTS[:2]], trainers.BpeTrainer(vocab_size=120))
    pieces = list(json.loads(learner.to_str())["model"]["vocab"])
    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *(f"<0x{i:02X}>" for i in range(256)), *pieces])}
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [pair for pair in cuts if set(pair) <= vocabulary.keys()]
    core = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    if scheme == "never":
        core.normalizer = normalizers.Replace(" ", "▁")
    elif scheme == "always":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(SPECIAL)
    return core


def make_tokenizer(kind):
    is_sentencepiece = kind in ("always", "first", "never")
    core = sentencepiece(kind) if is_sentencepiece else byte_level(kind)
    core.add_tokens(["<think>"])
    if has_bos := is_sentencepiece or kind in ("llama-bpe", "tekken"):
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = WITH_BOS if has_bos else CHATML
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def save_case(folder, name, **overrides):
    """Returns the model too."""
    model_type, kind, values = CASES[name]
    values = (
        {"vocab_size": ROWS, "hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.1} | values | overrides
    )
    if model_type == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        vision |= {"image_size": 8, "patch_size": 4}
        ids = {"image_token_index": ROWS - 1, "boi_token_index": ROWS - 2, "eoi_token_index": ROWS - 3}
        config = AutoConfig.for_model(
            "gemma3", text_config=SMALL | values, vision_config=vision, mm_tokens_per_image=4, **ids
        )
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    else:
        model = make_model(model_type, **values)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # biases and norms start all alike, where a misplaced one would not show
                weight.add_(torch.randn_like(weight) * 0.2)
    model.save_pretrained(folder)
    make_tokenizer(kind).save_pretrained(folder)
    return model
