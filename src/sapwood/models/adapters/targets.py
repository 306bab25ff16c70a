"""Which modules, and which fused experts, a new adapter goes on."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from copy import copy
from itertools import chain

import torch
from peft import PeftConfig, PeftType
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from sapwood.errors import SapwoodError, first_few, suggest
from sapwood.models.towers import head_of, tower_paths

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"
# One tensor holds these layers of every expert. Users, and checkpoints, know them by their names apart.
PARTS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
# peft refuses out_proj in these, because their CUDA kernels read its weight and would pass an adapter by.
MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# What peft's LoRA on a bare tensor does not have.
NOT_ON_EXPERTS = ("lora_dropout", "use_dora", "lora_bias", "fan_in_fan_out", "velora_config", "kasa_config")


def choose_targets(config: PeftConfig, model: PreTrainedModel, *, spare_towers: bool) -> None:
    """Turns the targets of `config`, which may be the default, into those that peft is to adapt in `model`."""
    towers, experts = tower_paths(model) if spare_towers else [], fused_experts(model)
    _check_names(config, model, experts)
    _refuse_tower_names(config, model, towers, experts)
    exclude(config, towers)
    if not getattr(config, "target_modules", None):
        return
    inside = tuple(f"{path}." for path in towers)
    asked, allowed = copy(config), copy(config)
    allowed.target_modules = ".*"

    def is_asked(*names: str) -> bool:
        is_allowed = all(check_target_module_exists(allowed, name) and not name.startswith(inside) for name in names)
        return is_allowed and (is_default or any(check_target_module_exists(asked, name) for name in names))

    names, linear = [name for name, _ in model.named_modules()], list(_linear_layers(model))
    if is_default := config.target_modules == ALL_LINEAR:
        uses = Counter(id(model.get_submodule(name).weight) for name in linear)
        # Adapters on layers that share a weight, as Zamba's do, could not be merged into it.
        own = [name for name in linear if uses[id(model.get_submodule(name).weight)] == 1]
        modules = [name for name in own if is_asked(name) and _is_adaptable(model, name)]
        if unreached := [name for name in _opaque_experts(model, [*linear, *experts]) if is_asked(name)]:
            logger.warning(
                "The adapter leaves out the experts, which are most of this model, because peft cannot adapt them as "
                "they are held: %s.",
                first_few(unreached),
            )
    else:
        holders = {tensor.rpartition(".")[0] for tensor in experts}
        modules = [name for name in names if is_asked(name) and name not in holders]
        if idle := [name for name in modules if _is_never_called(model, name)]:
            logger.warning(
                "The adapter learns nothing on %s, because the model reads their weights and never calls them. "
                "Remove them from adapter.targets.",
                first_few(idle),
            )
    is_converted = config.peft_type == PeftType.LORA and get_checkpoint_conversion_mapping(model.config.model_type)
    if garbled := _garbled(model, [name for name in modules if name in linear]) if is_converted else []:
        logger.warning("The adapter leaves out %s, because peft could not load them again.", first_few(garbled))
        modules = [name for name in modules if name not in garbled]
    given = getattr(config, "target_parameters", None)
    tensors = [tensor for tensor, aliases in experts.items() if given is None and is_asked(*aliases)]
    if tensors and (obstacle := _obstacle(config, model, tensors)):
        if not modules:
            raise SapwoodError(f"adapter.targets names only fused experts, and {obstacle}. Name other modules.")
        logger.warning("The adapter leaves out the experts, which are most of this model, because %s.", obstacle)
        tensors = []
    can_exclude = hasattr(config, "exclude_modules")
    # What peft would make of the targets as they are.
    is_misread = (modules != linear or towers) if is_default else (towers and not can_exclude)
    if (modules or tensors) and (experts or garbled or is_misread):
        config.target_modules = _endings(modules, [n for n in names if not (can_exclude and n.startswith(inside))])
    if tensors:
        config.target_parameters = sorted(_endings(tensors, experts))


def fused_experts(model: PreTrainedModel) -> dict[str, list[str]]:
    """Each tensor [experts, ., .] that stands for linear layers, with the names that a target may call it by."""
    found = {}
    for path, module in model.named_modules():
        is_of_experts = "expert" in f"{path} {type(module).__name__}".lower() and not isinstance(module, nn.Conv1d)
        for leaf, weight in module.named_parameters(recurse=False) if is_of_experts else ():
            if weight.ndim == 3:
                found[f"{path}.{leaf}"] = [path, *(f"{path}.{part}" for part in (leaf, *PARTS.get(leaf, ())))]
    return found


def _opaque_experts(model: PreTrainedModel, adaptable: Collection[str]) -> Iterator[str]:
    """Experts that are neither linear layers nor such tensors, as DBRX's are, and those in a kernel's own format."""
    for path, module in model.named_modules():
        if type(module).__name__.endswith("Experts") and not any(name.startswith(f"{path}.") for name in adaptable):
            yield path


def _linear_layers(model: PreTrainedModel) -> Iterator[str]:
    heads = (head_of(model), getattr(model, "score", None))
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and module not in heads:
            yield name


def _garbled(model: PreTrainedModel, names: list[str]) -> list[str]:
    """peft reads a LoRA through the rules for a family's older checkpoints, which may rewrite today's keys too."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]

    def within_layer(key: str) -> str:
        return re.split(r"\.\d+\.", key)[-1]

    keys = {name: f"{name}.lora_A.weight" for name in names if within_layer(name) != name}
    return [
        name for name, key in keys.items() if within_layer(rename_source_key(key, rules, [])[0]) != within_layer(key)
    ]


def _is_adaptable(model: PreTrainedModel, name: str) -> bool:
    leaf = name.rpartition(".")[2]
    is_forbidden = leaf == "out_proj" and model.config.model_type in MAMBAS
    is_spared = is_forbidden or _is_never_called(model, name) or _is_in_router(model, name)
    return not is_spared and _is_one_product(model.get_submodule(name))


def _is_never_called(model: PreTrainedModel, name: str) -> bool:
    """Mamba multiplies by the weight of its dt_proj itself."""
    parent, _, leaf = name.rpartition(".")
    return leaf == "dt_proj" and "Mamba" in type(model.get_submodule(parent)).__name__


@torch.no_grad()
def _is_one_product(layer: nn.Module) -> bool:
    """A family's own subclass of `nn.Linear` may be something else, such as one product for each group of heads."""
    if not (isinstance(layer, nn.Linear) and type(layer).__module__.startswith("transformers.models.")):
        return True
    try:
        return layer(layer.weight.new_zeros(1, 1, layer.in_features)).shape == (1, 1, layer.out_features)
    except (RuntimeError, TypeError, AttributeError, ValueError):
        return False


def _is_in_router(model: PreTrainedModel, name: str) -> bool:
    """A small change to a router sends tokens to other experts, which unsettles training."""
    parent: nn.Module = model
    for part in name.split("."):
        module = parent.get_submodule(part)
        is_gate = part in ("gate", "shared_expert_gate") and hasattr(parent, "experts")
        if is_gate or "router" in f"{part} {type(module).__name__}".lower():
            return True
        parent = module
    return False


def _obstacle(config: PeftConfig, model: PreTrainedModel, tensors: Collection[str]) -> str | None:
    if config.peft_type != PeftType.LORA:
        return "peft puts only LoRA on fused experts"
    options = [key for key in NOT_ON_EXPERTS if getattr(config, key, None)]
    if options or (isinstance(config.init_lora_weights, str) and config.init_lora_weights != "gaussian"):
        return f"peft's LoRA on fused experts has no {(options or [config.init_lora_weights])[0]}"
    if any(model.get_parameter(name).dtype.itemsize == 1 for name in tensors):
        return "they are stored quantised"
    return None


def _endings(chosen: Collection[str], names: Collection[str]) -> set[str]:
    """The last two parts of each chosen name, or all of it where that would also match another.

    A bare `gate_proj` would not do: peft reads it as a call for the experts too, in some families only.
    """
    endings = {name: ".".join(name.split(".")[-2:]) for name in names}
    shared = {endings[name] for name in endings.keys() - set(chosen)}
    return {name if endings[name] in shared else endings[name] for name in chosen}


def _check_names(config: PeftConfig, model: PreTrainedModel, experts: dict[str, list[str]]) -> None:
    """peft ignores a name that matches nothing, so long as another matches."""
    targets, whole = getattr(config, "target_modules", None), getattr(config, "modules_to_save", None) or []
    if isinstance(whole, str):
        raise SapwoodError(f"adapter.options.modules_to_save needs a list. Write it as [{whole}].")
    patterns = [*(getattr(config, "rank_pattern", None) or ()), *(getattr(config, "alpha_pattern", None) or ())]
    # A classifier's head has another name than the language model's, whose settings it may share.
    whole = [name for name in whole if model.can_generate() or name != "lm_head"]
    modules = [name for name, _ in model.named_modules()]
    kinds = [
        (() if isinstance(targets, str | None) else targets, [*modules, *chain(*experts.values())]),
        (filter(str.isidentifier, patterns), [*modules, *experts]),
        (whole, modules),
    ]
    for target, names in ((target, names) for given, names in kinds for target in given):
        if not any(f".{name}".endswith(f".{target}") for name in names):
            leaves = dict.fromkeys(name.rpartition(".")[2] for name in names if not name[-1:].isdigit() and name)
            raise SapwoodError(f"adapter: the model has no module '{target}'. {suggest(target, leaves)}")


def _refuse_tower_names(
    config: PeftConfig, model: PreTrainedModel, towers: Collection[str], experts: dict[str, list[str]]
) -> None:
    """The towers are frozen, so a name that is found nowhere else would have no effect."""
    if not (inside := tuple(f"{path}." for path in towers)):
        return
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    names += chain(*experts.values())
    for key in ("target_modules", "target_parameters", "modules_to_save", "rank_pattern", "alpha_pattern"):
        given = getattr(config, key, None) or ()
        for target in [given] if isinstance(given, str) else sorted(given):
            ending = target if key.endswith("pattern") else re.escape(target)
            pattern = re.compile(given if isinstance(given, str) else rf"(.*\.)?(?:{ending})")
            found = list(filter(pattern.fullmatch, names))
            if found and all(f"{name}.".startswith(inside) for name in found):
                setting = "targets" if key == "target_modules" else f"options.{key}"
                raise SapwoodError(
                    f"adapter.{setting}: '{target}' is only in the vision encoder or its connector, which are frozen. "
                    "Set model.train_vision=true, or remove it."
                )


def exclude(config: PeftConfig, towers: Collection[str]) -> None:
    """A name such as q_proj is found in the towers too, and so is every linear layer."""
    if not towers or not hasattr(config, "exclude_modules"):
        return
    given, patterns = config.exclude_modules, [rf"{re.escape(path)}(\..*)?" for path in towers]
    patterns += [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(given or ())]
    config.exclude_modules = "|".join(f"(?:{pattern})" for pattern in patterns)
