"""Gives a model that was loaded in Python a folder, named after its content, so that it is like any other model."""

import json
import logging
import sys
import tempfile
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from sapwood.config.overrides import merge
from sapwood.errors import SapwoodError, first_few
from sapwood.runtime.files import writing
from sapwood.runtime.hashing import digest, file_digest

logger = logging.getLogger(__name__)

MODELS_FOLDER = Path("runs/models")
PREFIX = "loaded-"  # of such a folder's name
# What these add to a model comes back when it is loaded again, or changes no output.
LIBRARIES = {"accelerate", "bitsandbytes", "peft", "torch", "torchao", "transformers", "transformers_modules"}


def with_loaded_model_stored(settings: Mapping[str, Any], root: Path) -> dict[str, Any]:
    """`settings`, in which a model or tokenizer that is an object has become a folder under `root`."""
    settings = merge({}, settings)
    if not isinstance(section := settings.get("model"), dict):
        return settings
    model, tokenizer = section.get("name"), section.get("tokenizer")
    if isinstance(model, tuple | list) and len(model) == 2 and tokenizer is None:
        model, tokenizer = model
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        changes = {"name": str(_store_model(model, tokenizer, root)), "tokenizer": None}
    elif hasattr(tokenizer, "save_pretrained"):
        changes = {"name": model, "tokenizer": str(_store(root, "tokenizer", partial(_write_tokenizer, tokenizer)))}
    else:
        return settings
    return settings | {"model": section | changes}


def _store_model(model: Any, tokenizer: Any, root: Path) -> Path:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel | PeftModel):
        raise SapwoodError(f"model is a {type(model).__name__}. Pass the transformers or peft model that is inside it.")
    if not hasattr(tokenizer, "save_pretrained"):
        raise SapwoodError("A loaded model needs its tokenizer or processor. Pass both, as model=(model, tokenizer).")
    is_adapted = isinstance(model, PeftModel)
    if not is_adapted and any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise SapwoodError(
            "The model has an adapter inside it. Pass the PeftModel that holds it, or save it and name that."
        )
    if any(weight.is_meta for weight in model.parameters()):
        raise SapwoodError("Some of the model's weights are not in memory. Save it, and name that folder as model.")
    name = _only_adapter(model) if is_adapted else None
    _warn_of_own_code(model)
    _warn_of_frozen_weights(model, name)
    # Saving changes a model's config, and unloading its modules. This copy shares the tensors.
    twin = deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})

    def write_base(folder: Path) -> None:
        (twin.unload() if is_adapted else twin).save_pretrained(folder)
        _write_tokenizer(tokenizer, folder)

    base = _store(root, model.config.model_type, write_base)
    return base if name is None else _store(root, "adapter", lambda folder: _write_adapter(model, name, base, folder))


def _warn_of_own_code(model: Any) -> None:
    def is_own(function: Any) -> bool:
        return str(getattr(getattr(function, "func", function), "__module__", None)).split(".")[0] not in LIBRARIES

    changed = []
    for name, module in model.named_modules():
        hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
        if any(map(is_own, chain([module.forward], *(each.values() for each in hooks)))):
            changed.append(name or type(model).__name__)
    if changed:
        logger.warning(
            "Sapwood runs the stock model with the loaded one's weights, and leaves out your hooks or your own "
            "forward in: %s.",
            first_few(changed),
        )


def _warn_of_frozen_weights(model: Any, adapter: str | None) -> None:
    """A model that is frozen whole was loaded for inference, and says nothing of what to train."""
    flags = {name: weight.requires_grad for name, weight in model.named_parameters() if weight.is_floating_point()}
    differing = [name for name, flag in flags.items() if flag != (adapter is None or adapter in name.split("."))]
    if differing and any(flags.values()):
        logger.warning(
            "The settings decide what is trained, so the loaded model's requires_grad flags are not followed for: %s.",
            first_few(differing),
        )


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    """A tokenizer keeps the padding and truncation of its last call, and would save them as if they were its own."""
    twin = deepcopy(tokenizer)
    if backend := getattr(getattr(twin, "tokenizer", twin), "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
    twin.save_pretrained(folder)


def _only_adapter(model: Any) -> str:
    if model.active_peft_config.is_prompt_learning:
        raise SapwoodError("The peft model learns a prompt, and Sapwood runs only weight adapters, such as LoRA.")
    status = model.get_model_status()
    if status.enabled is not True or status.merged_adapters or len(model.active_adapters) != 1:
        raise SapwoodError("The peft model needs one active adapter, which is neither merged nor disabled.")
    (name,) = model.active_adapters
    if others := sorted(model.peft_config.keys() - {name}):
        logger.warning("Only the active adapter is used. The peft model also has: %s.", ", ".join(others))
    return name


def _write_adapter(model: Any, name: str, base: Path, folder: Path) -> None:
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    save_file(
        {key: each.detach().cpu().clone().contiguous() for key, each in weights.items()},
        folder / "adapter_model.safetensors",
    )
    config = model.peft_config[name].to_dict() | {"base_model_name_or_path": str(base), "revision": None}
    if isinstance(config.get("init_lora_weights"), str):  # PiSSA and its kin have rewritten this base already
        config["init_lora_weights"] = True
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))


def _store(root: Path, kind: str, write: Callable[[Path], object]) -> Path:
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=root) as scratch:
            draft = Path(scratch) / "draft"
            draft.mkdir()
            write(draft)
            files = sorted(path for path in draft.rglob("*") if path.is_file())
            folder = root.resolve() / f"{PREFIX}{kind}-{digest(*map(file_digest, files))[:12]}"
            for path in files:  # one by one, since another process may be storing the same files
                target = folder / path.relative_to(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
    return folder
