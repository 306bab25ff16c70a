"""Checks that a run starts from and learns from the stage that it should, and that its model can run latents."""

import logging
from collections.abc import Collection
from dataclasses import asdict

from sapwood.config.latent import LatentSettings
from sapwood.config.model import ModelSettings
from sapwood.engine.scorer import Scorer
from sapwood.errors import SapwoodError
from sapwood.hub.latent_record import LatentRecord
from sapwood.hub.parts import load_config, load_tokenizer
from sapwood.methods.base import Context
from sapwood.trees.visibility import MARKUP, Rules

logger = logging.getLogger(__name__)


def check_start(model: ModelSettings, stage: int) -> None:
    """A stage may also go on from a result of its own."""
    if stage > 1:
        check_stage(model, "model", (1, stage), f"Stage {stage} starts from")
    elif (record := LatentRecord.load(model)) and record.stage > 1:
        raise SapwoodError(
            f"Stage 1 starts from a model with no latents, and {model.name} is a result of stage {record.stage}. "
            "Set model to the one that it came from."
        )


def check_teacher(context: Context, settings: LatentSettings) -> tuple[ModelSettings, Rules]:
    """The teacher, and the rules that it runs under: those that it was trained with."""
    student = context.config.model
    teacher = student.for_other(settings.teacher) if settings.teacher else student
    record = check_stage(teacher, "method.teacher", (settings.stage - 1,), f"Stage {settings.stage} learns from")
    if record and record.slots not in (None, settings.slots):
        raise SapwoodError(
            f"The teacher {teacher.name} has {record.slots} latents in a block, and method.slots is {settings.slots}. "
            f"Set method.slots={record.slots}."
        )
    if record and record.observation_tags not in (None, settings.observation_tags):
        logger.warning(
            "The teacher %s was trained with method.observation_tags=%s, and reads these rows the other way.",
            *(teacher.name, str(record.observation_tags).lower()),
        )
    if settings.teacher:
        context.check_vocabulary(settings.teacher, "method.teacher")
        if _shape(teacher) != _shape(student):
            raise SapwoodError(
                f"The teacher {teacher.name} is {_shape(teacher)}, and the model is {_shape(student)}, so their "
                "states cannot be compared. Name a teacher that was trained from the same model."
            )
    if settings.as_released:
        return teacher, Rules()  # the released code builds stage 3's teacher a mask, and does not pass it on
    return teacher, record.rules if record else LatentSettings(stage=settings.stage - 1).rules


def check_scored(model: ModelSettings, settings: LatentSettings) -> None:
    """A default must not take the place of what the model was trained with. A setting that is given may."""
    if (record := LatentRecord.load(model)) is None:
        return
    if record.stage != settings.stage:
        logger.warning("%s is of stage %d, and is scored as stage %d.", model.name, record.stage, settings.stage)
    if record.shifted:
        logger.warning("%s samples with rollout.latent_shift, and is scored without it.", model.name)
    trained: dict[str, object] = {"observation_tags": record.observation_tags}
    if record.slots and settings.stage > 1:
        trained |= {"slots": record.slots, **(asdict(record.rules) if record.stage == settings.stage else {})}
    for key, value in trained.items():
        if key not in settings.model_fields_set and value not in (None, getattr(settings, key)):
            raise SapwoodError(
                f"{model.name} was trained with method.{key}={str(value).lower()}, which is not the default. "
                "Add that setting, or give the run's config.yaml."
            )


def check_stage(model: ModelSettings, key: str, stages: Collection[int], needs: str) -> LatentRecord | None:
    """Weights with the markup and no record were trained elsewhere, and are taken on trust."""
    record, wanted = LatentRecord.load(model), min(stages)
    if record and record.stage in stages:
        return record
    own_tokens = load_tokenizer(model.model_copy(update={"special_tokens": ()})).get_added_vocab()
    if record is None and all(token in own_tokens for token in MARKUP):
        logger.warning("%s does not record its stage, so it is taken to be a result of stage %d.", model.name, wanted)
        return None
    found = f"is a result of stage {record.stage}" if record else "has no latent tokens"
    raise SapwoodError(
        f"{needs} a result of latent_sft's stage {wanted}, and {model.name} {found}. Set {key} to a run of that stage."
    )


def check_packed(scorer: Scorer) -> None:
    runner = scorer.runner
    if not (runner.packed and runner.separate_head):
        raise SapwoodError(
            "Stages 2 and 3 of latent_sft need Sapwood's own attention, and this run is on the plain path. "
            "Remove train.packing and model.attention, or name another model."
        )


def _shape(model: ModelSettings) -> str:
    config = load_config(model)
    text = config.get_text_config()
    return f"a {config.model_type} of {text.num_hidden_layers} layers and width {text.hidden_size}"
