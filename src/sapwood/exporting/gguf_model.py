"""Writes a model as GGUF, in the terms of llama.cpp's code for its family. What that code cannot run is refused."""

import logging
import math
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sapwood.errors import SapwoodError, suggest

logger = logging.getLogger(__name__)

FILE = "model.gguf"
TYPES = {"f32": TensorType.F32, "f16": TensorType.F16, "bf16": TensorType.BF16, "q8_0": TensorType.Q8_0}
K_QUANTS = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
K_BLOCK = 256  # weights

# llama.cpp's architecture for each of transformers' model types.
ARCHITECTURES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "granite")}
ARCHITECTURES |= {"mistral": "llama", "gemma3_text": "gemma3", "granitemoehybrid": "granite"}
WITH_TOWERS = ("gemma3", "mistral3")  # whose text model is one of those
LLAMA_LIKE = ("llama", "granite")  # which rotate neighbouring features, and take biases and rope_freqs
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6}  # of this many layers, the last sees the whole context
LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # by which llama.cpp knows the models that scale queries otherwise

_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "shared_mlp.output_linear": "ffn_down",
}
_SANDWICH_NAMES = {  # where each block has a norm before it and another after it
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def check_type(name: str) -> None:
    if name not in (*TYPES, *K_QUANTS):
        raise SapwoodError(f"--quantize {name} is not a type of GGUF's. {suggest(name, (*TYPES, *K_QUANTS))}")
    if name in K_QUANTS and shutil.which("llama-quantize") is None:
        raise SapwoodError(
            f"--quantize {name} needs llama-quantize, which is not on PATH. Install llama.cpp, as with "
            "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, or use --quantize q8_0."
        )


def architecture_of(config: PreTrainedConfig) -> str | None:
    return ARCHITECTURES.get((config.get_text_config() if config.model_type in WITH_TOWERS else config).model_type)


def model_metadata(config: PreTrainedConfig) -> dict[str, Any]:
    """It needs no weights, so a model is refused before they are read."""
    if (architecture := architecture_of(config)) is None:
        raise SapwoodError(
            f"Sapwood writes no GGUF for the family {config.model_type}, only for Llama, Mistral, Qwen2, Qwen3, "
            "Gemma 1 to 3 and Granite. Export without --format gguf, and convert that with llama.cpp."
        )
    text = config.get_text_config()
    _check_layers(text, architecture)
    if text is not config:
        logger.warning("The GGUF holds the text model alone, so it will take no images.")
    metadata = {
        "block_count": text.num_hidden_layers,
        "context_length": text.max_position_embeddings,
        "embedding_length": text.hidden_size,
        "feed_forward_length": getattr(text, "shared_intermediate_size", text.intermediate_size),
        "attention.head_count": text.num_attention_heads,
        "attention.head_count_kv": text.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": float(text.rms_norm_eps),
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), _head_size(text)),
        **_rope(text, architecture),
        **_windows(text, architecture),
    }
    scales = {
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "attention_multiplier": "attention.scale",
        "logits_scaling": "logit_scale",
    }
    metadata |= {key: float(value) for own, key in scales.items() if (value := getattr(text, own, None))}
    return {f"{architecture}.{key}": value for key, value in metadata.items()}


def _check_layers(text: PreTrainedConfig, architecture: str) -> None:
    activation = getattr(text, "hidden_activation", None) or text.hidden_act
    if activation not in (("gelu", "gelu_pytorch_tanh") if architecture.startswith("gemma") else ("silu", "swish")):
        raise _refusal(architecture, f"the activation {activation}")
    if text.model_type == "granitemoehybrid":
        if text.num_local_experts or any(kind in ("mamba", "linear_attention") for kind in text.layer_types):
            raise _refusal(architecture, "the experts or Mamba layers of this granitemoehybrid")
        if text.position_embedding_type != "rope":
            raise _refusal(architecture, "attention with no rotary positions")
    for key in ("use_bidirectional_attention", *["attention_bias"] * (architecture not in (*LLAMA_LIKE, "qwen2"))):
        if getattr(text, key, None):
            raise _refusal(architecture, key)
    if architecture == "gemma2" and not (text.attn_logit_softcapping and text.final_logit_softcapping):
        raise _refusal(architecture, "logits with no soft-capping")
    if architecture == "gemma3" and text.attn_logit_softcapping:
        raise _refusal(architecture, "attn_logit_softcapping")


def _rope(text: PreTrainedConfig, architecture: str) -> dict[str, Any]:
    rope, metadata = text.rope_parameters, {}
    if architecture == "gemma3":
        rope, local = rope["full_attention"], rope["sliding_attention"]
        if local["rope_type"] != "default" or rope["rope_type"] not in ("default", "linear"):
            raise _refusal(architecture, "any rotary scaling but a linear one of the global layers")
        # The second is Ollama's name for it.
        metadata = dict.fromkeys(("rope.freq_base_swa", "rope.local.freq_base"), float(local["rope_theta"]))
    kind, metadata["rope.freq_base"] = rope["rope_type"], float(rope["rope_theta"])
    # `dynamic` changes nothing within the context, and `llama3` is the tensor rope_freqs.
    if kind not in ("default", "dynamic", "linear", "yarn", *["llama3"] * (architecture in LLAMA_LIKE)):
        raise _refusal(architecture, f"{kind} rotary scaling")
    fixed = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
    for key, value in fixed.items():
        if rope.get(key) not in (None, value):
            raise _refusal(architecture, f"rope_parameters.{key}={rope[key]}")
    if kind not in ("linear", "yarn"):
        return metadata
    factor = rope["factor"] or text.max_position_embeddings / rope["original_max_position_embeddings"]
    scaling = {"type": kind, "factor": float(factor)}
    if kind == "yarn":
        scaling["original_context_length"] = rope["original_max_position_embeddings"]
        # llama.cpp applies the paper's attention factor and then this. Qwen3's is in its weights: see `_query_scale`.
        own = 1.0 if architecture == "qwen3" else ROPE_INIT_FUNCTIONS[kind](text)[1]
        scaling["attn_factor"] = own / (1 + 0.1 * math.log(factor))
    return metadata | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _windows(text: PreTrainedConfig, architecture: str) -> dict[str, Any]:
    window = getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    slides = [kind == "sliding_attention" for kind in kinds]
    if (usual := WINDOW_PERIODS.get(architecture)) is None:
        if not (window and any(slides) and window < text.max_position_embeddings):
            return {}
        logger.warning("llama.cpp's %s has no sliding window, so the context ends at %d tokens.", architecture, window)
        return {"context_length": window}
    for period in (usual, *range(1, len(slides) + 2)):
        if slides == [(layer + 1) % period > 0 for layer in range(len(slides))]:
            break
    else:
        raise _refusal(architecture, "layer_types that do not repeat")
    if period == usual:
        return {"attention.sliding_window": window}
    logger.warning("One layer in %d sees the whole context. Ollama takes it to be one in %d.", period, usual)
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": period}


def _head_size(text: PreTrainedConfig) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def _refusal(architecture: str, what: str) -> SapwoodError:
    return SapwoodError(f"llama.cpp's {architecture} cannot run {what}. Export without --format gguf.")


def _tensors(model: PreTrainedModel, architecture: str) -> Iterator[tuple[str, Tensor]]:
    text, decoder = model.config.get_text_config(), model.get_decoder()
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    one = float(architecture.startswith("gemma"))  # which its norms add to their weights
    yield "token_embd.weight", embedding
    yield "output_norm.weight", decoder.norm.weight + one
    if head.data_ptr() != embedding.data_ptr():
        if architecture in ("gemma", "gemma2"):
            raise _refusal(architecture, "a head that is not tied to the embeddings")
        yield "output.weight", head
    if text.rope_parameters.get("rope_type") == "llama3":
        unscaled = text.rope_parameters["rope_theta"] ** -(torch.arange(0, _head_size(text), 2) / _head_size(text))
        yield "rope_freqs.weight", unscaled / ROPE_INIT_FUNCTIONS["llama3"](text)[0]
    names = _LAYER_NAMES | (_SANDWICH_NAMES if architecture in WINDOW_PERIODS else {})
    for index, layer in enumerate(decoder.layers):
        for key, weight in layer.named_parameters():
            module, _, part = key.rpartition(".")
            if module == "shared_mlp.input_linear":
                yield from zip(
                    (f"blk.{index}.ffn_{half}.weight" for half in ("gate", "up")), weight.chunk(2), strict=True
                )
                continue
            if (name := names.get(module)) is None:
                raise _refusal(architecture, f"the weight {key}")
            if name.endswith("norm"):
                weight = weight + one
            if name in ("attn_q", "attn_k") and architecture in LLAMA_LIKE:
                # transformers rotates each feature of a head with the one half a head away.
                weight = weight.unflatten(0, (-1, 2, _head_size(text) // 2)).transpose(1, 2).flatten(0, 2)
            if name == ("attn_q" if architecture == "gemma2" else "attn_q_norm"):
                weight = weight * _query_scale(text, architecture)
            yield f"blk.{index}.{name}.{part}", weight


def _query_scale(text: PreTrainedConfig, architecture: str) -> float:
    """What the queries' last weight must make up for, since a runtime would read it from no key."""
    if architecture == "qwen3":  # Ollama leaves out YaRN's factor, which is on both the queries and the keys
        return ROPE_INIT_FUNCTIONS["yarn"](text)[1] ** 2 if text.rope_parameters["rope_type"] == "yarn" else 1.0
    is_27b = text.num_hidden_layers == LAYERS_OF_27B[architecture]
    assumed = text.hidden_size // text.num_attention_heads if is_27b else _head_size(text)
    return math.sqrt(assumed / text.query_pre_attn_scalar)


def _type_of(weight: Tensor, name: str) -> TensorType:
    """Vectors stay exact, and a matrix is quantised only if its rows are whole blocks."""
    if weight.ndim == 1:
        return TensorType.F32
    return TensorType.F16 if weight.shape[1] % gguf.GGML_QUANT_SIZES[TYPES[name]][0] else TYPES[name]


@torch.no_grad()
def write_gguf(model: PreTrainedModel, metadata: Mapping[str, Any], name: str, path: Path) -> None:
    """`model` is in float32, and `name` is one of `TYPES` or `K_QUANTS`."""
    if name in K_QUANTS:
        return _write_k_quant(model, metadata, name, path)
    architecture = architecture_of(model.config)
    assert architecture is not None
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if name == "f32" else f"MOSTLY_{name.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(len(model.get_input_embeddings().weight))
        for key, value in metadata.items():
            # llama.cpp reads every count and id as unsigned.
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        kinds = set()
        # The file lists all of its tensors before the first, and only one is encoded at a time.
        for key, weight in _tensors(model, architecture):
            kinds.add(stored := _type_of(weight, name))
            shape = gguf.quant_shape_to_byte_shape(weight.shape, stored)
            writer.add_tensor_info(key, shape, np.dtype(np.uint8), math.prod(shape), stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, weight in _tensors(model, architecture):
            writer.write_tensor_data(gguf.quantize(weight.detach().numpy(), _type_of(weight, name)))
    if kinds - {TensorType.F32, TYPES[name]}:
        logger.warning("Some matrices' rows are not whole blocks of %s, so those are stored in f16.", name)
    return None


def _write_k_quant(model: PreTrainedModel, metadata: Mapping[str, Any], name: str, path: Path) -> None:
    whole = path.with_suffix(".f16.gguf")
    write_gguf(model, metadata, "f16", whole)
    result = subprocess.run(["llama-quantize", whole, path, name], capture_output=True, text=True, errors="replace")
    whole.unlink()
    if result.returncode:
        cause = " ".join(result.stderr.strip().splitlines()[-2:]) or f"status {result.returncode}"
        raise SapwoodError(f"llama-quantize failed, so nothing was exported: {cause}. Update it, or use q8_0.")
    if any(weight.shape[1] % K_BLOCK for weight in model.get_decoder().parameters() if weight.ndim == 2):
        logger.warning("Some matrices' rows are not whole blocks of %s, so those are stored in a larger type.", name)


@torch.no_grad()
def round_weights(model: PreTrainedModel, name: str) -> None:
    """Gives `model` the values that a file of one of `TYPES` holds."""
    for weight in {*model.get_decoder().parameters(), model.get_output_embeddings().weight}:
        if (kind := _type_of(weight, name)) != TensorType.F32:
            weight.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind)))
