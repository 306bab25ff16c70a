import pytest

from sapwood.report.history import Curves
from sapwood.report.verdict import concerns, verdict
from tests.report.folders import ramp

HEALTHY_RL = {"reward": (0.2, 0.7), "no_signal": (0.3, 0.5), "truncated": (0.4, 0.1), "kl": (0, 0.3)}


def losses(*values):
    return [{"loss": value} for value in values]


@pytest.mark.parametrize(
    ("held_out", "tone", "words"),
    [
        (losses(0.693, 0.4), "better", "improved on held-out data. Held-out loss fell from 0.693 to 0.4."),
        (losses(2, 3), "worse", "got worse"),
        (losses(2, 1.999), "level", "barely changed"),
        (losses(2), "level", "too early"),
        ([], "level", "Nothing was held out, so there is no verdict. Training loss fell"),
        ([{"reward": 0.5}, {"reward": 0.25}], "worse", "reward fell from 0.5 to 0.25"),
        ([{"reward": -2.0}, {"reward": -1.0}], "better", "reward rose"),
        ([{"loss": 0.6, "reward_accuracy": 0.5}, {"loss": 0.9, "reward_accuracy": 0.7}], "level", "50% to 70%"),
    ],
)
def test_the_verdict_rests_on_held_out_figures(held_out, tone, words):
    result = verdict(Curves(ramp(held_out=held_out)))
    assert result.tone == tone and words in f"{result.headline} {result.detail}"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (ramp(held_out=losses(1, 0.8, 0.7), logprob_chosen=(-40, -45)), None),
        (ramp(**HEALTHY_RL, reply_length=(50, 80), held_out=[{"reward": r} for r in (0.2, 0.7, 0.67)]), None),
        (ramp(held_out=losses(1, 0.6, 0.9)), "Overfitting"),
        (ramp(**HEALTHY_RL, held_out=[{"reward": r} for r in (0.2, 0.7, 0.4)]), "Overfitting"),
        (ramp(loss=(1, 2), held_out=losses(1, 1.5, 2)), None),  # it diverged, and the verdict says so
        (ramp(logprob_chosen=(-40, -150), reward_chosen=(0, -11)), "Chosen log-probability is collapsing"),
        (ramp(held_out=[{"logprob_chosen": -40}, {"logprob_chosen": -90}]), "Chosen log-probability is collapsing"),
        (ramp(logprob_chosen=(-40, -150), reward_chosen=(0, 1)), None),  # the later rows were longer
        (ramp(**HEALTHY_RL | {"no_signal": (1, 1)}), "No reward signal"),
        (ramp(**HEALTHY_RL | {"truncated": (0.2, 0.9)}), "Most replies are truncated"),
        (ramp(**HEALTHY_RL | {"kl": (0, 6)}), "Runaway KL"),
        (ramp(kl=(0, 6), reward_margin=(0, 1)), None),  # KTO's is a sum over a reply
        (ramp(**HEALTHY_RL, reply_length=(30, 200)), "Runaway length"),
        ([*ramp(), {"step": 21, "loss": None}], "Non-finite steps"),
    ],
)
def test_each_fault_is_named_and_a_sound_run_has_none(lines, expected):
    assert [concern.name for concern in concerns(Curves(lines))] == [expected] * bool(expected)
