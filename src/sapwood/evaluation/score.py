"""Each row's log-probabilities under a model."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from sapwood.config.latent import LatentSettings
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.engine.scorer import ForwardOptions, Scorer
from sapwood.engine.setup import make_scorer
from sapwood.errors import SapwoodError
from sapwood.evaluation.progress import Progress
from sapwood.methods.latent.lineage import check_packed, check_scored
from sapwood.methods.latent.stages import student_row
from sapwood.models.load import load_language_model
from sapwood.runtime.device import place
from sapwood.trees.tree import Tree

ROWS_AT_ONCE = 32


def score(config: Config, callback: Progress) -> Iterator[dict[str, Any]]:
    """For each input row in file order, the summed log-probability of each branch; None for a dropped row."""
    latent = config.latent if config.latent and config.latent.stage > 1 else None
    if config.latent:
        check_scored(config.model, config.latent)
    data = prepare_data(config, allow_empty=True)
    if data.kind == "prompts":
        raise SapwoodError(
            "These rows are read as prompts, so they have no completion to score. Set method=sft or dpo."
        )
    for line in data.totals():
        callback.note(line)
    scorer = make_scorer(load_language_model(config.model, place(config.model), config.adapter), config)
    if latent:
        check_packed(scorer)
    rows = data.rows()
    while batch := list(islice(rows, ROWS_AT_ONCE)):
        trees = [row.example.tree for row in batch if row.example is not None]
        sums = iter(_with_latents(scorer, trees, latent) if latent and trees else scorer.sums(trees))
        for row in batch:
            logprobs = None if row.example is None else next(sums)
            if not all(map(math.isfinite, logprobs or ())):
                raise SapwoodError(f"{row.source}, row {row.row}: its score is not finite. Check the model's weights.")
            yield {"row": row.row, "logprobs": logprobs}


def _with_latents(scorer: Scorer, trees: Sequence[Tree], settings: LatentSettings) -> list[list[float]]:
    """The model makes its own latents, as in the stage's eval pass."""
    options = ForwardOptions(latent_rows=[student_row(tree.branches[0], settings) for tree in trees])
    return scorer.table(trees, options=options).sum(1, keepdim=True).tolist()
