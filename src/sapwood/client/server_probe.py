"""Holds a server to the trainer on a short text, so that a run never learns from another policy's samples unawares."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sapwood.engine.scorer import ForwardOptions, Scorer
from sapwood.sampling.server import ServerError
from sapwood.trees.tree import Branch, Distribution, Tree

TEXT = (
    "The ferry left at 7:45, and by noon Ada had sold 12 of her 30 pears. Wie viele bleiben? def left(n): return 30 - n"
)
LONGEST, PROMPT, SAMPLED = 48, 8, 24  # tokens
# The mean distance of two log-probabilities, in nats, that rounding may explain.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 0.005, 0.15
LEAST_MOVE = 1e-5  # that an update must make for the lack of it to show

Logprobs = NDArray[np.float32]


@dataclass(frozen=True)
class Scores:
    """Of one text."""

    trainer: Logprobs
    server: Logprobs

    @property
    def gap(self) -> float:
        return distance(self.trainer, self.server)


def distance(a: Logprobs, b: Logprobs) -> float:
    return float(np.abs(a - b).mean())


def score(scorer: Scorer, branch: Branch, distribution: Distribution) -> Logprobs:
    return scorer.table([Tree((branch,))], options=ForwardOptions(distribution))[0].cpu().numpy()


def check_model(address: str, served: str, model: str, scores: Scores, tolerance: float) -> None:
    if scores.gap > tolerance:
        raise ServerError(
            f"The server {address} has a wrong model: it serves {served}, whose log-probabilities are "
            f"{scores.gap:.3g} nats a token from those of {model}. Serve that model, with the run's model settings."
        )


def check_update(address: str, step: int, before: Scores, now: Scores, tolerance: float) -> None:
    moved, followed = distance(now.trainer, before.trainer), distance(now.server, before.server)
    if moved > LEAST_MOVE and followed < moved / 100:
        raise ServerError(
            f"The weight update after step {step} did nothing on the server {address}: the trainer's "
            f"log-probabilities have moved by {moved:.2g} nats a token, and the server's by {followed:.2g}. "
            "Look in its log, and check that the address leads to one server only."
        )
    if now.gap > tolerance:
        raise ServerError(
            f"After the weight update of step {step}, the server {address} is {now.gap:.3g} nats a token from the "
            "trainer, so the update did nothing or arrived in part. Look in its log for weights that it did not load."
        )


def check_sampling(
    address: str, temperature: float, sampled: Logprobs, expected: Mapping[float, Logprobs], tolerance: float
) -> None:
    """`expected` has the trainer's scores of what the server sampled, at the run's temperature and at 1."""
    gaps = {each: distance(sampled, own) for each, own in expected.items()}
    gap = gaps[temperature]
    # Near 1, a temperature that is left out does less than the tolerance allows for.
    if gap > tolerance / min(1.0, temperature) or gap > 2 * gaps[1.0] + LEAST_MOVE:
        raise ServerError(
            f"The server {address} samples at a wrong temperature, or reports another: its log-probabilities are "
            f"{gap:.3g} nats a token from the trainer's at rollout.temperature={temperature:g}. "
            "Start vLLM with --logprobs-mode processed_logprobs."
        )
