"""The tokens that stand for something other than text, and that a model therefore may not choose."""

from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedModel

from sapwood.config.rollout import RolloutSettings
from sapwood.errors import SapwoodError
from sapwood.hub.latent_record import LatentRecord
from sapwood.hub.parts import load_tokenizer
from sapwood.hub.source import source_of
from sapwood.models.vision import image_processor_of
from sapwood.trees.tree import Distribution
from sapwood.trees.visibility import END_TOKEN, SLOT_TOKEN, START_TOKEN


@dataclass(frozen=True)
class Thinking:
    """A block of latent thinking: the model chooses `start`, and `slots` times `slot` and then `end` are forced."""

    slots: int
    start: int
    slot: int
    end: int
    shifted: bool = False  # the first slot takes the place of `start`


class Controls:
    """The tokenizer and the processor are read only for a model that needs them, and only once."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.unshared: tuple[int, ...] = ()
        """Ids in the padding of its vocabulary that a teacher has no embedding for."""

    def thinking(self, settings: RolloutSettings) -> Thinking | None:
        """How the model thinks in latents under these settings, if it does."""
        record = LatentRecord.of(getattr(self._model, "generation_config", None))
        slots = settings.latent_slots or (record.slots if record else None)
        shifted = bool(record and record.shifted) if settings.latent_shift is None else settings.latent_shift
        if shifted and not slots:
            raise SapwoodError(
                f"rollout.latent_shift would have no effect, since {self._model.name_or_path} does not record how "
                "many latents make a block. Set rollout.latent_slots."
            )
        if not slots:
            return None
        start, slot, end = self._markup
        return Thinking(slots, start, slot, end, shifted)

    def distribution(self, settings: RolloutSettings) -> Distribution:
        """What completions are sampled from, and then scored under, so that the ratio starts at 1."""
        thinking = self.thinking(settings)
        banned = (*self._of_images, *self.unshared, *((thinking.slot, thinking.end) if thinking else ()))
        return Distribution(settings.temperature or 1.0, banned)  # a greedy choice is the same at any temperature

    @cached_property
    def _of_images(self) -> tuple[int, ...]:
        image_processor = image_processor_of(self._model)
        return image_processor.control_ids if image_processor else ()

    @cached_property
    def _markup(self) -> list[int]:
        vocabulary, tokens = load_tokenizer(source_of(self._model)).get_vocab(), (START_TOKEN, SLOT_TOKEN, END_TOKEN)
        if missing := [token for token in tokens if token not in vocabulary]:
            raise SapwoodError(
                f"The model {self._model.name_or_path} cannot think in latents, since it has no token {missing[0]}. "
                "Train it with method=latent_sft, or remove rollout.latent_slots."
            )
        return [vocabulary[token] for token in tokens]
