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
    "gradient_checkpointing": "train.activation_checkpointing",
    "save_steps": "train.checkpoint_every",
    "eval_steps": "train.eval_every",
    "model_name_or_path": "model",
    "dataset": "data",
    "dataset_name": "data",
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
    "output_dir": "output",
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "dataset_config": "data.config",
    "dataset_num_proc": "data.workers",
    "dataset_text_field": "data.columns",
    "max_seq_length": "data.max_length",
    "max_prompt_length": "data.max_length",
    "chat_template_path": "data.template",
    "chat_template_kwargs": "data.template_options",
    "system": "data.system",
    "system_prompt": "data.system",
    "default_system": "data.system",
    "fp16": "model.precision",
    "torch_dtype": "model.precision",
    "attn_implementation": "model.attention",
    "optim": "train.optimizer",
    "eval_strategy": "train.eval_every",
    "save_strategy": "train.checkpoint_every",
    "save_total_limit": "train.keep_checkpoints",
    "load_best_model_at_end": "train.keep_best",
    "metric_for_best_model": "train.keep_best",
    "lora_r": "adapter.r",
    "lora_alpha": "adapter.alpha",
    "lora_dropout": "adapter.dropout",
    "lora_target_modules": "adapter.targets",
    "target_modules": "adapter.targets",
    "report_to": "log.trackers",
    "run_name": "log.name",
    "logging_steps": "log.every",
    "entropy_coef": "method.entropy_bonus",
    "reward_weights": "reward.weight",
}
# Theirs that have no twin here, or whose value would mean something else.
FOREIGN_ADVICE = {
    name: advice
    for names, advice in {
        "per_device_train_batch_size gradient_accumulation_steps": (
            "Set train.batch_size to a whole step's examples, over all processes; train.micro_batch_tokens sets memory"
        ),
        "per_device_eval_batch_size": "Remove it: train.micro_batch_tokens sets the memory for eval rows too",
        "loss_type": "Choose a method, such as method=ipo; for grpo set method.average; or give your own method.loss",
        "use_weighting": "Set method=wpo",
        "use_peft peft_config": "Set adapter=lora",
        "load_in_4bit": "Set model.quantization=nf4, with adapter=lora",
        "load_in_8bit": "Set model.quantization=int8, with adapter=lora",
        "padding_free assistant_only_loss completion_only_loss precompute_ref_log_probs": (
            "Remove it: that is what happens by default"
        ),
        "resume_from_checkpoint": "The same command resumes a run, and train.from starts a new one from a checkpoint",
        "push_to_hub hub_model_id": "Set push=USER/NAME",
        "use_vllm": "To sample on a vLLM server, set rollout.server=URL",
        "sweep": "Only `sapwood train` runs a sweep. Give this command one value for each setting",
        "plan": "It is for `sapwood plan`. Remove it to train",
        "deepspeed fsdp": "Start with torchrun, and set parallel.shard",
    }.items()
    for name in names.split()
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
    given = fault["input"]
    text = f"Setting {key}: {fault['msg'][0].lower()}{fault['msg'][1:]}, not {reprlib.repr(given)}."
    if isinstance(given, list) or (isinstance(given, str) and "," in given):
        text += f" To try each value in a run of its own, give `sapwood train` sweep.{key}=[A,B]."
    return text


def explain_flag(flag: str, keys: list[str]) -> str:
    """For `--learning_rate`, as other trainers take it."""
    name = flag.lstrip("-").partition("=")[0].replace("-", "_")
    opening = f"There is no option {flag.partition('=')[0]}: settings are key=value, after an optional YAML file"
    if name in FOREIGN_ADVICE:
        return f"{opening}. {FOREIGN_ADVICE[name]}."
    ours = [key for key in keys if key.count(".") < 2 and name in (key, key.rpartition(".")[2])]
    if name == "config":
        return f"{opening}, as in `sapwood train run.yaml`."
    key = min(ours, key=len, default=FOREIGN_NAMES.get(name))
    return f"{opening}. Did you mean {key}=VALUE?" if key else f"{opening}, as in train.steps=100."


def _unknown(key: str, keys: list[str], method: str) -> str:
    section, _, leaf = key.rpartition(".")
    if leaf in FOREIGN_ADVICE:
        return f"There is no setting {key}. {FOREIGN_ADVICE[leaf]}."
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
    # Among the names of all sections, a loose match is mostly a wrong one.
    nearest = get_close_matches(leaf, siblings, 1) or get_close_matches(leaf, leaves, 1, cutoff=0.75)
    nearest = [leaf] if leaf in leaves else nearest
    if nearest:
        return f"There is no setting {key}. Did you mean {leaves[nearest[0]]}?"
    return f"There is no setting {key}. " + (f"Choose from: {', '.join(siblings)}." if siblings else "Remove it.")
