"""A tokenizer as GGUF's metadata. llama.cpp has tokenizers of its own, so this says which one gives the same ids."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from gguf import TokenType
from transformers import PreTrainedTokenizerBase

from sapwood.data.templates import probes
from sapwood.data.templates.template import Template
from sapwood.data.templates.vocabulary import Vocabulary
from sapwood.data.wording import listed
from sapwood.errors import SapwoodError

logger = logging.getLogger(__name__)

Spec = dict[str, Any]  # tokenizer.json, or a part of it

_GPT2, _DIGITS = "ByteLevel", "Digits"  # the steps that split with no pattern of their own
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
# llama.cpp's name for a way to split text, and for whether a word in the vocabulary skips the merges.
PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}
SPACE = "▁"
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


def tokenizer_metadata(tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int], rows: int) -> dict[str, Any]:
    """For a model with `rows` embeddings. Where chats and plain text cannot both keep their ids, chats do."""
    spec, vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()), Vocabulary.of(tokenizer, stop_ids)
    if spec["model"]["type"] != "BPE":
        raise _refusal(f"it is a {spec['model']['type']} model, and not BPE")
    template = tokenizer.chat_template
    prompt = Template(tokenizer, template).attempt([probes.ASKS], prompt=True) if template else None
    if re.search(r"\bdict\(", template or ""):
        logger.warning("The chat template calls dict(), as its fallbacks for tools do, and llama-server cannot.")
    own: dict[str, Any]
    if is_sentencepiece := spec["model"]["byte_fallback"]:
        opens_with_token = prompt is not None and prompt.startswith(tuple(vocabulary.added))
        own = {"model": "llama", "pre": "default", "scores": _scores(spec, rows)}
        own["add_space_prefix"] = _adds_space(spec, opens_with_token)
    else:
        # llama.cpp will not load an empty list, and no byte-level text has this pair.
        merges = [" ".join(pair) for pair in spec["model"]["merges"]] or [f"{SPACE} {SPACE}"]
        own = {"model": "gpt2", "pre": _pre_tokenizer(spec), "merges": merges}
    own["tokens"], own["token_type"] = _tokens(spec, rows, stop_ids, is_sentencepiece)
    own["add_bos_token"] = bool(vocabulary.bos) and (prompt is None or prompt.startswith(vocabulary.bos))
    own["add_eos_token"] = False
    if vocabulary.bos and not own["add_bos_token"]:
        logger.warning("The chat template writes no %s, so llama.cpp will add none to plain text.", vocabulary.bos)
    # A template's `eos_token` is the first of these. Ollama's own engine reads the list.
    stops = [i for i in dict.fromkeys([tokenizer.eos_token_id, *stop_ids]) if i is not None]
    own |= dict(zip(STOP_KEYS, stops, strict=False)) | {"eos_token_ids": stops}
    if more := tokenizer.convert_ids_to_tokens(stops[len(STOP_KEYS) :]):
        logger.warning("GGUF names three stop tokens, so give llama-server %s as `stop` too.", listed(more))
    own["bos_token_id"] = vocabulary.frame.bos[0] if vocabulary.bos else tokenizer.bos_token_id
    own |= {"unknown_token_id": tokenizer.unk_token_id, "padding_token_id": tokenizer.pad_token_id}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": template}
    return {key: value for key, value in metadata.items() if value is not None}


def _tokens(spec: Spec, rows: int, stop_ids: Sequence[int], is_sentencepiece: bool) -> tuple[list[str], list[int]]:
    """One for each embedding, with its type."""
    tokens, types = [f"[PAD{i}]" for i in range(rows)], [TokenType.UNUSED] * rows
    pieces = {token: i for token, i in spec["model"]["vocab"].items() if i < rows}
    for token, i in pieces.items():
        is_byte = is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[i], types[i] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    added = [token for token in spec["added_tokens"] if token["id"] < rows]
    for token in added:
        # Gemma lists runs of spaces as added tokens, but text reaches them only through the merges.
        if not (is_sentencepiece and SPACE in token["content"] and token["content"] in pieces and not token["special"]):
            is_control = token["special"] or token["id"] in stop_ids
            tokens[token["id"]] = token["content"]
            types[token["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if greedy := [token["content"] for token in added if token["lstrip"] or token["rstrip"]]:
        logger.warning("In llama.cpp, %s will not swallow the white space beside it.", listed(greedy))
    return tokens, list(map(int, types))


def _pre_tokenizer(spec: Spec) -> str:
    # Text is nearly always in NFC already.
    if changes := [step["type"] for step in _steps(spec["normalizer"]) if step["type"] != "NFC"]:
        raise _refusal(f"it normalises text with {changes[0]}")
    steps, splits = list(_steps(spec["pre_tokenizer"])), []
    if not any(step["type"] == "ByteLevel" for step in steps):
        raise _refusal("it neither works on bytes nor falls back on them")
    for step in steps:
        if step.get("add_prefix_space"):
            raise _refusal("it is byte-level, and puts a space before each text")
        if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            splits.append(step["pattern"].get("Regex"))
        elif step.get("use_regex", True):
            splits.append(step["type"] if step.get("individual_digits", True) else "numbers")
    if name := PRE_TOKENIZERS.get((tuple(splits), spec["model"]["ignore_merges"])):
        return name
    raise _refusal(f"it splits text as none of {', '.join(PRE_TOKENIZERS.values())} does")


def _scores(spec: Spec, rows: int) -> list[float]:
    """SentencePiece joins the pair whose token scores highest, where tokenizer.json ranks the pairs themselves."""
    vocabulary, merges = spec["model"]["vocab"], spec["model"]["merges"]
    scores = [-float(len(merges))] * rows
    for rank, pair in reversed(list(enumerate(merges))):
        if (token := vocabulary["".join(pair)]) < rows:
            scores[token] = -float(rank)
    return scores


def _adds_space(spec: Spec, chats_open_with_token: bool) -> bool:
    """llama.cpp adds SentencePiece's space at the start and after every control token, or else nowhere."""
    where = "never"
    for step in (*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])):
        if step["type"] in ("Metaspace", "Prepend"):
            where = step.get("prepend_scheme", "always")
        elif step.get("pattern") != {"String": " "}:  # the steps that turn spaces into SPACE
            raise _refusal(f"it has a {step['type']} step, which SentencePiece lacks")
    if where == "first" and chats_open_with_token:
        logger.warning(
            "The tokenizer puts a space before plain text but not after a control token, and llama.cpp does both or "
            "neither. So that chats keep their ids, it will do neither: start a plain prompt with a space."
        )
        return False
    if where == "first":
        logger.warning("llama.cpp will put a space after each control token, where this tokenizer puts none.")
    return where != "never"


def _steps(stage: Spec | None) -> Iterator[Spec]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(step)
    elif stage:
        yield stage


def _refusal(cause: str) -> SapwoodError:
    return SapwoodError(f"llama.cpp would give other ids than this tokenizer: {cause}. Export without --format gguf.")
