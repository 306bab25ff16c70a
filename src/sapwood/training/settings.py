"""A run's settings: those that training needs, its folder, and what a resume may change."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from sapwood.config.data import DataSettings, Source
from sapwood.config.load import Loader
from sapwood.config.methods import METHODS
from sapwood.config.overrides import explicit, merge
from sapwood.config.rollout import RolloutSettings
from sapwood.config.root import Config
from sapwood.config.section import Section
from sapwood.config.train import RUINOUS_RATE, TrainSettings
from sapwood.errors import SapwoodError
from sapwood.rewards.builtin import BUILT_INS
from sapwood.training.schedule import ADAPTIVE

logger = logging.getLogger(__name__)

MAY_CHANGE = {
    *(f"train.{key}" for key in TrainSettings.SPEED_KEYS),
    *(f"data.{key}" for key in DataSettings.SPEED_KEYS),
    *(f"rollout.{key}" for key in RolloutSettings.SPEED_KEYS),
    *("eval", "model.attention", "reward.timeout", "train.steps", "train.epochs", "model.device", "output", "versions"),
    *("parallel", "log", "push", "method.online_teacher", "reward.options.concurrency", "reward.options.url"),
}
LOCATIONS = {"model.name", "data.train.path", "data.eval.path", "method.reference", "method.critic", "method.teacher"}
LOCATIONS |= {"train.from", "method.expert.path", "method.replay.path"}
LOADED_LATER = {"model.name", "model.config", "model.tokenizer", "adapter.load", "reward.name"}
LOADED_LATER |= {f"method.{key}" for key in ("reference", "critic", "teacher", "loss", "advantage")}
LOADED_LATER |= {"rollout.tools", "rollout.environment", "rollout.agent"}
# At these values a key asks for its default, which on a resume is the saved value.
OPEN_VALUES = {
    ("model", "precision"): "auto",
    ("model", "revision"): None,
    ("data", "max_length"): None,
    ("train", "learning_rate"): None,
}


def check_trainable(config: Config) -> None:
    """Asks for the settings that training needs, and that the other commands can do without."""
    if config.method is None:
        raise SapwoodError(
            f"The setting method is missing. Add it, such as method=dpo. Choose from: {', '.join(METHODS)}."
        )
    has_reward = config.reward or config.rollout.may_give_rewards
    if config.kind == "prompts" and config.method.needs_reward and not has_reward:
        raise SapwoodError(
            f"The method {config.method.name} needs a reward. Add one, such as reward=rewards.py:name or reward=number."
        )
    if config.latent:
        config.latent.check_trainable()


def warn_of(train: TrainSettings) -> None:
    if train.checkpoint_every is None and train.keep_checkpoints != TrainSettings().keep_checkpoints:
        logger.warning("train.keep_checkpoints has no regular checkpoints to keep. Set train.checkpoint_every.")
    if (rate := train.learning_rate or 0) >= RUINOUS_RATE:
        logger.warning(
            "train.learning_rate is %g, and AdamW moves each weight by about that much at every step, which ruins a "
            "model. Usual rates are from 1e-6 to 1e-3.",
            rate,
        )


def output_folder(config: Config) -> Path:
    assert config.method is not None
    if config.output:
        return Path(config.output).expanduser()
    source = config.data.train[0].path
    data = Path(re.sub("^sample:", "sample-", source)).name.partition(".")[0] if isinstance(source, str) else "rows"
    name = f"{config.method.name}-{Path(config.model.name).resolve().name}-{data}"
    return Path("runs") / re.sub(r"[^\w.-]+", "", name).strip("-")


def anchored(config: Config) -> Config:
    """With absolute paths to the models and the code that load later, since a reward may change the working folder."""

    def anchor(value: Any, key: str) -> Any:
        if isinstance(value, Section):
            found = {name: anchor(each, f"{key}.{name}") for name, each in value}
            return value.model_copy(update={name: new for name, new in found.items() if new != getattr(value, name)})
        if isinstance(value, tuple):
            return tuple(anchor(each, key) for each in value)
        if isinstance(value, dict) and key in LOADED_LATER:
            return {name: anchor(each, key) for name, each in value.items()}
        is_path = key in LOADED_LATER and isinstance(value, str) and not (key == "reward.name" and value in BUILT_INS)
        if is_path and os.path.exists(re.sub(r"(?<=\.py):[\w.]+$", "", value)):  # noqa: PTH110 - Path's can raise
            return str(Path(value).absolute())
        return value

    names = {key.partition(".")[0] for key in LOADED_LATER}
    return config.model_copy(update={name: anchor(getattr(config, name), name) for name in names})


def resumed(config: Config, saved: Mapping[str, Any], output: Path) -> Config:
    """The saved settings with the user's laid over them. A change to what is learned is refused by name."""
    before, given = Config(**saved), explicit(config)
    assert config.method is not None and before.method is not None
    for (section, key), value in OPEN_VALUES.items():
        if given.get(section, {}).get(key, ...) == value:
            del given[section][key]
    changes = [f"method ({before.method.name} to {config.method.name})"]
    if config.method.name == before.method.name:
        # `steps` overrides `epochs`, so a saved one would hide a new number of epochs.
        new_epochs = "epochs" in given.get("train", {}) and config.train.epochs != before.train.epochs
        if new_epochs and config.train.steps in (None, before.train.steps):
            given["train"]["steps"] = None
        # The layout belongs to the launch, which may have another number of processes.
        config = Config(**merge({**saved, "parallel": {}}, given))
        kept = {key: _with_revisions(getattr(config.data, key), getattr(before.data, key)) for key in ("train", "eval")}
        config = config.model_copy(update={"data": config.data.model_copy(update=kept)})
        old, new = (each.model_dump(mode="json", by_alias=True) for each in (before, config))
        changes = list(_changes(old, new))
        if config.train.schedule in ADAPTIVE and config.train.eval_every != before.train.eval_every:
            changes.append(f"train.eval_every, which the {config.train.schedule} schedule follows")
    if changes:
        raise SapwoodError(
            f"{output} holds a run with other settings, and is never overwritten. Changed: {'; '.join(changes)}. "
            "Set another output, or restore these to resume."
        )
    return config


def warn_of_edits(saved: Mapping[str, Any], copy: str, output: Path) -> None:
    """An edited config.yaml is believed, since that is how a run follows files that have moved."""
    if copy and (changes := list(_changes(yaml.load(copy, Loader), saved))):
        logger.warning(
            "%s has been edited, and the run no longer has the settings that it trained with. Changed: %s.",
            output / "config.yaml",
            "; ".join(changes),
        )


def _with_revisions(given: Sequence[Source] | None, saved: Sequence[Source] | None) -> Sequence[Source] | None:
    """A Hub data set that is named again with no revision stays at the commit that the run recorded."""
    if not given or not saved or len(given) != len(saved):
        return given
    return tuple(
        new if new.revision or not old.revision else new.model_copy(update={"revision": old.revision})
        for new, old in zip(given, saved, strict=True)
    )


def _changes(before: Any, after: Any, key: str = "") -> Iterator[str]:
    if key in MAY_CHANGE or before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from _changes(before.get(name), after.get(name), f"{key}.{name}" if key else name)
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for old, new in zip(before, after, strict=True):
            yield from _changes(old, new, key)
    elif key in LOCATIONS and os.path.realpath(str(before)) == os.path.realpath(str(after)):
        return
    elif isinstance(before, list) and isinstance(after, list):
        yield f"{key} ({len(before)} entries to {len(after)})"
    else:
        yield f"{key} ({before} to {after})"
