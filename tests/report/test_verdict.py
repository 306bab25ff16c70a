import itertools
import json
import re

import numpy as np
import pytest

from sapwood.report import page
from sapwood.report.concerns import concerns
from sapwood.report.history import History
from sapwood.report.ranking import ranking
from sapwood.report.verdict import verdict
from tests.support.folders import Page, make_run, ramp

HEALTHY_RL = {"reward": (0.2, 0.7), "no_signal": (0.3, 0.5), "truncated": (0.4, 0.1), "kl": (0, 0.3)}


@pytest.fixture
def history(tmp_path):
    numbers = itertools.count()

    def history(lines=None, eval_rows=None, **options):
        folder = make_run(tmp_path / f"run{next(numbers)}", ramp() if lines is None else lines, **options)
        notes = {"plan": {"held_out_rows": eval_rows}, "data": {}, "warnings": [], "before": [], "after": []}
        if eval_rows:
            (folder / "report.json").write_text(json.dumps(notes))
        return History.read(folder)

    return history


def scores(right, count):
    return [1] * right + [0] * (count - right)


def losses(*values):
    return [{"loss": value} for value in values]


@pytest.mark.parametrize(
    ("evals", "tone", "words"),
    [
        (losses(0.693, 0.4), "level", "not certain. Eval loss fell from 0.693 to 0.4. The run lacks each row's"),
        (losses(2, 3), "level", "eval.baseline=org/model"),
        (losses(2, 1.999), "level", "barely changed"),
        (losses(2), "level", "too early"),
        ([], "level", "Nothing was held out, so there is no verdict. Training loss fell"),
        ([{"reward": 0.5}, {"reward": 0.25}], "level", "reward fell from 0.5 to 0.25"),
        ([{"reward": -2.0}, {"reward": -1.0}], "level", "reward rose"),
        ([{"loss": 0.6, "reward_accuracy": 0.5}, {"loss": 0.9, "reward_accuracy": 0.7}], "level", "50% to 70%"),
        (losses(2, 1, None), "worse", "could not be measured. The eval figure at step 20"),
        ([{"reward": None, "entropy": 2}, {"reward": None, "entropy": 1}], "level", "no verdict"),
    ],
)
def test_means_alone_give_no_sure_verdict(evals, tone, words, history):
    result = verdict(history(ramp(evals=evals)))
    assert result.tone == tone and words in f"{result.headline} {result.detail}"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (ramp(evals=losses(1, 0.8, 0.7), logprob_chosen=(-40, -45)), None),
        (ramp(**HEALTHY_RL, reply_length=(50, 80), evals=[{"reward": r} for r in (0.2, 0.7, 0.67)]), None),
        (ramp(evals=losses(1, 0.6, 0.9)), "Overfitting"),
        (ramp(**HEALTHY_RL, evals=[{"reward": r} for r in (0.2, 0.7, 0.4)]), "Overfitting"),
        (ramp(loss=(1, 2), evals=losses(1, 1.5, 2)), None),  # it diverged, and the verdict says so
        (ramp(logprob_chosen=(-40, -150), reward_chosen=(0, -11)), "Chosen log-probability is collapsing"),
        (ramp(evals=[{"logprob_chosen": -40}, {"logprob_chosen": -90}]), "Chosen log-probability is collapsing"),
        (ramp(logprob_chosen=(-40, -150), reward_chosen=(0, 1)), None),  # the later rows were longer
        (ramp(**HEALTHY_RL | {"no_signal": (1, 1)}), "No reward signal"),
        (ramp(**HEALTHY_RL | {"truncated": (0.2, 0.9)}), "Most completions are truncated"),
        (ramp(**HEALTHY_RL | {"kl": (0, 6)}), "Runaway KL"),
        (ramp(kl=(0, 6), reward_margin=(0, 1)), None),  # KTO's is a sum over a completion
        (ramp(**HEALTHY_RL, reply_length=(30, 200)), "Runaway length"),
        (ramp(logprob_chosen=(-40, -150), evals=[{"logprob_chosen": -40}, {"logprob_chosen": -42}]), None),
        ([*ramp(), {"step": 21, "loss": 0, "grad_norm": 0}], None),
        (ramp(grad_norm=(0, 0)), "Skipped steps"),
        ([*ramp(), {"step": 21, "loss": None}], "Non-finite steps"),
        (ramp(sampler_gap=(0.004, 0.02), effective_sample_size=(1, 0.9), corrected_fraction=(0, 0.02)), None),
        (ramp(sampler_gap=(0.01, 0.3)), "The gap between sampler and trainer is growing"),
        (ramp(sampler_gap=(0.2, 0.2), corrected_fraction=(0.3, 0.3)), "The gap between sampler and trainer is wide"),
        (ramp(failed=(0, 0.1), out_of_turns=(0.9, 0.1), tool_errors=(0.9, 0.1)), None),
        (ramp(failed=(0, 0.4)), "Failed episodes"),
        (ramp(out_of_turns=(0.5, 0.9)), "Most episodes run out of turns"),
        (ramp(tool_errors=(0.9, 0.9)), "Most tool calls fail"),
        (ramp(learning_rate=(1e4, 0)), "The learning rate is too high"),
        (ramp(learning_rate=(0.3, 0)), None),  # its loss fell
    ],
)
def test_each_fault_is_named_and_a_sound_run_has_none(lines, expected, history):
    assert [concern.name for concern in concerns(history(lines))] == [expected] * bool(expected)


@pytest.mark.parametrize(
    ("before", "after", "tone", "words"),
    [
        # By the exact sign test, five changes one way have p = 0.0625, and six have p = 0.031.
        (scores(30, 64), scores(35, 64), "level", "not certain"),
        (scores(30, 64), scores(36, 64), "better", "improved"),
        (scores(36, 64), scores(30, 64), "worse", "got worse"),
        (scores(30, 64), scores(36, 64)[::-1], "level", "not certain"),  # the same means, from other rows
        ([0.5] * 3, [1] * 3, "level", "not certain"),
        ([0.5] * 32, scores(19, 32), "level", "not certain"),  # DPO starts from ties
        ([0.5] * 32, scores(25, 32), "better", "improved"),
        ([0], [1], "level", "not certain"),
        (scores(30, 64), scores(30, 64), "level", "barely changed"),
    ],
)
def test_the_verdict_pairs_the_rows(before, after, tone, words, history):
    result = verdict(history(rows={0: {"reward_accuracy": before}, 20: {"reward_accuracy": after}}))
    assert result.tone == tone and words in result.headline and f"on {len(before)} row" in result.detail
    assert ("would settle it" in result.detail) == (words == "not certain")


@pytest.mark.parametrize(
    ("method", "share", "tone"), [("dpo", 0.75, "level"), ("dpo", 0.9, "better"), ("kto", 0.9, "level")]
)
def test_an_accuracy_of_the_release_is_believed_only_if_no_pairing_could_explain_it(method, share, tone, history):
    lines = ramp(evals=[{"reward_accuracy": 0.5}, {"reward_accuracy": share}])
    result = verdict(history(lines, 32, method={"name": method}))
    assert result.tone == tone and ("sapwood eval" in result.detail) == (tone == "level")


def test_rewards_of_the_release_are_paired_from_its_samples(history):
    def judged(after, kept=None):
        passes = {0: scores(30, 64), 20: after}
        samples = [
            {"step": step, "held_out": held_out, "origin": f"row {row}", "reply": "", "reward": reward * held_out}
            for step, rewards in passes.items()
            for held_out in (False, True)
            for row, reward in enumerate(rewards)
        ]
        lines = ramp(evals=[{"reward": np.mean(rewards)} for rewards in passes.values()])
        return verdict(history(lines, samples=samples[:kept])).tone

    assert judged(scores(36, 64)) == "better"
    assert judged(scores(36, 64)[::-1]) == judged(scores(36, 64), kept=-20) == "level"


def test_preferences_are_judged_by_their_ranking_and_a_loss_comes_with_a_caution(history):
    before, after = {"loss": np.linspace(5, 6, 40).tolist()}, {"loss": np.linspace(3, 4, 40).tolist()}
    plain = verdict(history(rows={0: before, 20: after}))
    assert plain.tone == "better" and "format" in plain.detail
    rows = {0: before | {"reward_accuracy": scores(21, 40)}, 20: after | {"reward_accuracy": scores(19, 40)}}
    assert verdict(history(rows=rows)).headline == "The result is not certain."


def test_a_step_that_was_picked_needs_more_evidence(history):
    rows = {step: {"reward": scores(30, 64)} for step in range(0, 20, 2)} | {20: {"reward": scores(37, 64)}}
    assert verdict(history(rows=rows)).tone == "better"
    stopped = verdict(history(rows=rows, status={"finished": False, "steps": 30}))
    assert stopped.tone == "level" and "allows for 10 eval passes" in stopped.detail
    for right, words in ((37, "may differ from the start only by chance"), (45, "improved")):
        peak = rows | {10: {"reward": scores(right, 64)}, 20: {"reward": scores(31, 64)}}
        assert f"best/, of step 10, {words}" in verdict(history(rows=peak, status={"best": 10})).detail


def test_runs_are_ranked_with_allowance_for_their_number(history, tmp_path):
    def rank(*rights):
        runs = [history(rows={20: {"reward": scores(right, 64)}}) for right in rights]
        return ranking(runs, "abcdef"[: len(runs)]), runs

    assert rank(30, 37)[0].headline == "b is the best."
    many, runs = rank(30, 37, 29, 28, 30, 10)
    assert "not certain" in many.headline and re.search(r"about \d+ eval rows", many.detail)
    assert [place.run for place in many.places] == [1, 0, 4, 2, 3, 5] and many.places[-1].behind.tone == "worse"
    assert "-0.422 [" in Page(page.report([run.folder for run in runs], tmp_path / "all.html")).text
    assert rank(30, 30)[0].headline == "a is level with b."
    other_reward = history(rows={20: {"reward": scores(9, 64)}}, reward="other.py:f")
    for other, words in ((history(), "no figures"), (history(rows={20: {"reward": [1]}}), "different eval rows")):
        assert words in ranking([runs[0], other], "ab").detail
    assert "means the same" in ranking([runs[0], other_reward], "ab").detail


def test_kto_runs_are_not_ranked_on_rows_of_one_label(history):
    runs = [history(rows={20: {"reward_accuracy": scores(right, 40)}}, method={"name": "kto"}) for right in (10, 40)]
    assert ranking(runs, "ab").headline == "These runs cannot be ranked."


def test_different_preference_methods_are_ranked_by_a_figure_that_they_share(history):
    def run(method, own, right):
        sums = {"logprob_chosen": scores(right, 40), "logprob_rejected": [0.5] * 40}
        return history(rows={20: {"reward_accuracy": scores(own, 40), **sums}}, method={"name": method})

    result = ranking([run("dpo", 40, 10), run("simpo", 20, 30)], ["dpo", "simpo"])
    assert (result.headline, result.metric, result.places[0].value) == ("simpo is the best.", "accuracy", 0.75)


def test_a_fork_or_a_stopped_run_says_which_steps_were_compared(history):
    lines = ramp(evals=losses(3, 2, 1))
    assert "between" not in verdict(history(lines)).detail
    assert "between steps 10 and 20" in verdict(history([line for line in lines if line["step"] >= 10])).detail
    assert "between steps 0 and 10" in verdict(history([line for line in lines if line["step"] < 15])).detail


def test_one_lucky_or_unlucky_completion_raises_no_alarm_and_no_hope(history):
    lines = ramp(**HEALTHY_RL, evals=[{"reward": r} for r in (0.2, 0.7, 0.5)])
    assert [len(concerns(history(lines, rows))) for rows in (10, 20, 1000)] == [0, 0, 1]
    for count, expected in ((20, 0), (100, 1)):
        rows = {step: {"reward": scores(count * tenths // 10, count)} for step, tenths in ((0, 2), (10, 7), (20, 5))}
        assert len(concerns(history(ramp(**HEALTHY_RL), rows=rows))) == expected
    for end, spread, is_solved in ((0.02, 0.1, False), (1, 0.5, True)):
        (concern,) = concerns(history(ramp(reward=(0, end), reward_spread=(spread, spread), no_signal=(1, 1))))
        assert ("may be solved" in concern.text) == is_solved


def test_a_vlpo_run_that_kept_no_group_is_unchanged_whatever_its_held_out_reward_did(history):
    lines = ramp(grad_norm=(0, 0), tokens=(0, 0), kept_share=(0, 0), evals=[{"reward": 0.2}, {"reward": 0.9}])
    result, (concern,) = verdict(history(lines)), concerns(history(lines))
    assert result.headline == "The model is unchanged." and "20 of 20" in result.detail
    assert "method.max_accuracy" in concern.text


@pytest.mark.parametrize(
    ("figures", "warns"),
    [
        ({"text_loss": [1.0] * 48, "zeroed/text_loss": [1.5] * 48}, False),
        ({"text_loss": [0.001] * 48, "zeroed/text_loss": [0.003] * 48}, True),
        ({"reward": scores(48, 48), "zeroed/reward": scores(20, 48)}, False),
        ({"reward": [0] * 48, "zeroed/reward": [0] * 48, "text_loss": [1] * 48, "zeroed/text_loss": [2] * 48}, False),
        ({"reward": scores(48, 48), "zeroed/reward": scores(48, 48), "text_loss": [1] * 48}, True),
    ],
)
def test_the_verdict_says_when_zeroing_the_latents_costs_nothing(figures, warns, history):
    run = history(rows={0: {name: [0.5] * 48 for name in figures}, 20: figures})
    assert ("Zeroing its latents" in verdict(run).headline) == warns
    assert ("The latents are not used" in [concern.name for concern in concerns(run)]) == warns


def test_a_wide_gap_to_the_sampler_names_the_setting_that_causes_it(history):
    (stale,) = concerns(history(ramp(sampler_gap=(0.01, 0.3), staleness=(2, 2), effective_sample_size=(1, 0.2))))
    assert "rollout.max_staleness" in stale.text and "effective sample size" in stale.text


def test_a_distilled_loss_is_called_a_divergence(history):
    rows = {0: {"loss": np.linspace(5, 6, 40).tolist()}, 20: {"loss": np.linspace(3, 4, 40).tolist()}}
    result = verdict(history(rows=rows, method={"name": "distill", "teacher": "org/large", "on_policy": 1.0}))
    assert result.tone == "better" and "divergence from the teacher on the student's own" in result.detail


def test_a_cost_of_zeroing_that_may_be_chance_is_doubted(history):
    figures = {"reward": scores(20, 100), "zeroed/reward": scores(18, 100)[::-1]}
    run = history(rows={0: {"reward": scores(20, 100)}, 20: figures})
    assert "The latents may not be used" in [concern.name for concern in concerns(run)]
    assert "may cost nothing" in verdict(run).headline
