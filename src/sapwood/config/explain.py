"""Turns pydantic's list of faults into one message that names the key and the remedy."""

import reprlib
from difflib import get_close_matches

from pydantic import ValidationError

from sapwood.config.methods import METHODS

EXAMPLES = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": "rows.jsonl"}

# What other trainers call these settings, where the spelling gives no hint.
FOREIGN_NAMES = {
    "lr": "train.learning_rate",
    "lr_scheduler_type": "train.schedule",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "per_device_train_batch_size": "train.batch_size",
    "gradient_accumulation_steps": "train.micro_batch_tokens",
    "gradient_checkpointing": "train.activation_checkpointing",
    "save_steps": "train.checkpoint_every",
    "eval_steps": "train.eval_every",
    "model_name_or_path": "model",
    "dataset": "data",
    "dataset_name": "data",
    "loss_type": "method",
    "ref_model": "method.reference",
    "bf16": "model.precision",
    "dtype": "model.precision",
    "epsilon": "method.clip_low",
    "epsilon_high": "method.clip_high",
    "num_iterations": "method.updates",
    "scale_rewards": "method.std",
    "importance_sampling_level": "method.ratio",
    "mask_truncated_completions": "method.mask_truncated",
    "beta": "method.kl_coefficient",
    "reward_funcs": "reward",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
}


def explain(error: ValidationError, keys: list[str], method: str) -> str:
    # A misspelt key often causes the other faults, such as a missing one.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    # pydantic also puts places in a list, and the members of a union, into the location.
    key = ".".join(part for part in fault["loc"] if isinstance(part, str) and "[" not in part)
    if fault["type"] == "extra_forbidden":
        return _unknown(key, keys, method)
    if fault["type"] == "missing":
        key = {"model.name": "model", "data.train": "data"}.get(key, key)
        return f"The setting {key} is missing. Add it, such as {key}={EXAMPLES.get(key, '...')}."
    if fault["type"] == "value_error":
        reason = str(fault["ctx"]["error"]).rstrip(".")
        text = f"Setting {key}: {reason}" if key else reason
        return text if text.endswith("?") else f"{text}."
    return f"Setting {key}: {fault['msg'][0].lower()}{fault['msg'][1:]}, not {reprlib.repr(fault['input'])}."


def _unknown(key: str, keys: list[str], method: str) -> str:
    section, _, leaf = key.rpartition(".")
    siblings = {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
    if (
        section == "method"
        and FOREIGN_NAMES.get(leaf) not in keys
        and (users := [name for name, kind in METHODS.items() if leaf in kind.model_fields])
    ):
        return (
            f"The method {method} would ignore {key}, which is for {', '.join(users)}. "
            f"Remove it. The keys of {method} are: {', '.join(siblings)}."
        )
    leaves = {known.rpartition(".")[2]: known for known in keys if known.count(".") < 2} | siblings
    leaves |= {foreign: ours for foreign, ours in FOREIGN_NAMES.items() if ours in keys and foreign not in leaves}
    nearest = [leaf] if leaf in leaves else get_close_matches(leaf, siblings, 1) or get_close_matches(leaf, leaves, 1)
    if nearest:
        return f"There is no setting {key}. Did you mean {leaves[nearest[0]]}?"
    return f"There is no setting {key}. " + (f"Choose from: {', '.join(siblings)}." if siblings else "Remove it.")
