"""A judge that is a model on this machine."""

import logging
from collections.abc import Sequence
from functools import cached_property

import torch

from sapwood.config.inference import ModelConfig
from sapwood.config.model import ModelSettings
from sapwood.data.records import Message, Record, RowError
from sapwood.data.templates import Renderer
from sapwood.engine.scorer import Scorer
from sapwood.engine.setup import make_scorer
from sapwood.errors import SapwoodError
from sapwood.models.identity import fingerprint
from sapwood.models.load import is_classifier, load_language_model
from sapwood.rewards.model import UNLIMITED
from sapwood.rewards.verdicts import Scale
from sapwood.runtime.caches import ScoreCache
from sapwood.runtime.device import place
from sapwood.runtime.hashing import digest

logger = logging.getLogger(__name__)


class LocalJudge:
    """Writes nothing. A question and its verdicts are one tree, and the result is the mean under their probabilities.

    The weights load at the first question, by when `sapwood eval` has let go of the models that it judges.
    """

    def __init__(self, model: ModelSettings) -> None:
        if is_classifier(model):
            raise SapwoodError(f"The judge {model.name} is a reward model. Use it as reward={model.name}.")
        self._model, self._renderer, self._has_warned = model, Renderer.load(model), False

    @cached_property
    def _loaded(self) -> tuple[Scorer, ScoreCache]:
        model = load_language_model(self._model, place(self._model))
        return make_scorer(model, ModelConfig(model=self._model)), ScoreCache(fingerprint(model).scores)

    def __call__(self, questions: Sequence[str], scale: Scale) -> list[float | None]:
        if not questions:
            return []
        verdicts = tuple([Message(role="assistant", content=line)] for line in scale.lines)
        asked = (f"{question} Reply with only one of: {scale.choices}." for question in questions)
        records = [Record([Message(role="user", content=text)], verdicts) for text in asked]
        limit = self._renderer.context_length or UNLIMITED
        rendered = self._renderer.render(records, "scored", max_length=limit, truncation="drop")
        trees = [None if isinstance(row, RowError) else row.tree for row in rendered]
        if not all(trees) and not self._has_warned:
            self._has_warned = True
            logger.warning("The judge %s gives None to a case that is over its %d tokens.", self._model.name, limit)
        keys = [digest("judge", *(part for b in t.branches for part in b.content())) if t else None for t in trees]
        scorer, cache = self._loaded
        new = {key: tree for key, tree in zip(keys, trees, strict=True) if key and tree and key not in cache}
        cache.update(dict(zip(new, scorer.sums(list(new.values())), strict=True)))
        cache.save()
        values = torch.tensor(list(scale.values.values()))
        return [float(torch.tensor(cache[key]).softmax(0) @ values) if key else None for key in keys]
