"""The tensors in a model's files that transformers does not load, such as multi-token-prediction heads."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from sapwood.errors import first_few
from sapwood.hub.fetch import fetch
from sapwood.hub.source import ModelSource

# Older versions of transformers stored these buffers, which the model now computes.
COMPUTED = re.compile(r"(inv_freq|position_ids|\.masked_bias|\.(attn|attention)\.(bias|causal_mask))$")
HEADS = ("lm_head", "embed_out")  # which a classifier has `score` in place of
DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")  # in a config


@dataclass(frozen=True)
class SpareTensors:
    kept: dict[str, Path] = field(default_factory=dict)  # each with its file; a saved model gets them as they are
    lost: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, model: PreTrainedModel, source: ModelSource, unexpected: Collection[str], *, stored_quantized: bool
    ) -> "SpareTensors":
        """For a model just loaded. `unexpected` is transformers' list, which omits what a family expects to skip.

        The files may be quantised though the model is not: transformers dequantises what the device cannot run.
        """
        stored = fetch("weights", source.name, lambda: _stored(source.base.folder(weights=True)))
        spare = dict(_unplaced(model, [key for key in stored if not COMPUTED.search(key)]))
        if not model.can_generate():
            heads = (*HEADS, getattr(model, "replaced_head", HEADS[0]))
            spare = {key: name for key, name in spare.items() if not any(f".{head}." in f".{name}" for head in heads)}
        if stored_quantized:
            # Scales lie beside the weights that they belong to. The rest would be unreadable in a plain model.
            blocks = {name for name, _ in model.named_modules()}
            return cls(lost=tuple(key for key, name in spare.items() if _block(name) not in blocks))
        # What the user's own config cuts off is not wanted back.
        is_reshaped = source.settings.config or source.settings.config_overrides
        lost = tuple(key for key, name in spare.items() if is_reshaped and name in unexpected)
        return cls({key: stored[key] for key in spare if key not in lost}, lost)

    def warnings(self, name: str) -> Iterator[str]:
        for keys, fate in ((self.kept, "A saved or exported model gets them unchanged"), (self.lost, "None is saved")):
            if keys:
                yield f"The files of {name} hold tensors that its model does not run: {first_few(keys)}. {fate}."

    def add_to(self, folder: Path) -> None:
        """Puts them in the last file of the model that transformers has saved in `folder`."""
        if not self.kept:
            if self.lost:
                _declare_no_drafts(folder / CONFIG_NAME)
            return
        tensors: dict[str, Tensor] = {}
        for file in dict.fromkeys(self.kept.values()):
            stored = load_state_dict(str(file))
            tensors |= {key: stored[key].clone() for key, own in self.kept.items() if own == file}
        last, draft = max(folder.glob("model*.safetensors")), folder / "spare.partial"
        save_file(tensors | load_file(last), draft, {"format": "pt"})
        draft.replace(last)
        if (path := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
            index = json.loads(path.read_bytes())
            index["weight_map"] |= dict.fromkeys(tensors, last.name)
            index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
            path.write_text(json.dumps(index, indent=2, sort_keys=True))


def keep_spare(model: PreTrainedModel, spare: SpareTensors) -> None:
    vars(model)["sapwood_spare"] = spare


def spare_of(model: PreTrainedModel) -> SpareTensors:
    return vars(model).get("sapwood_spare", SpareTensors())


def _declare_no_drafts(path: Path) -> None:
    """A server would otherwise look for multi-token-prediction layers that the files no longer hold."""
    config = json.loads(path.read_bytes())
    for part in (config, config.get("text_config") or {}):
        part |= {key: 0 for key in DRAFT_LAYERS if part.get(key)}
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _stored(folder: Path) -> dict[str, Path]:
    """Each tensor's file, from the files that transformers would choose."""
    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if (single := folder / name).is_file():
            return dict.fromkeys(_keys(single), single)
        if (index := folder / f"{name}.index.json").is_file():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return {key: folder / shard for shard in shards for key in _keys(folder / shard)}
    return {}


def _keys(file: Path) -> list[str]:
    if file.suffix != ".safetensors":
        return list(load_state_dict(str(file), map_location="meta"))
    with safe_open(file, "pt") as opened:
        return opened.keys()


def _unplaced(model: PreTrainedModel, keys: list[str]) -> Iterator[tuple[str, str]]:
    """The keys that lead to no weight of the model by transformers' rules, each with the name that those give it."""
    own = model.state_dict()
    if all(key in own for key in keys):
        return
    rules = get_model_conversion_mapping(model)
    renamings, converters = ([r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))
    for key in sorted(keys):
        name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key not in own:
            yield key, name


def _block(name: str) -> str:
    """The numbered layer that a weight lies in, or else its outermost two modules."""
    layer = re.match(r".*?\.\d+(?=\.)", name)
    return layer[0] if layer else ".".join(name.split(".")[:-1][:2])
