import itertools
import math

import numpy as np
import pytest

from sapwood.evaluation.figures import (
    difference,
    difference_of_shares,
    estimates,
    groups_of,
    means,
    once,
    student_quantile,
)


def test_a_mean_divides_once_over_all_rows():
    rows = [{"loss": (1.0, 1)} | once({"reward": 1}), {"loss": (297.0, 99)} | once({"reward": None})]
    assert means(rows) == pytest.approx({"loss": 2.98, "perplexity": math.exp(2.98), "reward": 1})


@pytest.mark.parametrize(
    ("risk", "degrees", "tabled"),
    [
        (0.05, 1, 12.706),
        (0.05, 2, 4.303),
        (0.05, 19, 2.093),
        (0.01, 30, 2.750),
        (0.001, 5, 6.869),
        (0.05, 10**6, 1.960),
    ],
)
def test_students_quantiles_are_those_of_the_tables(risk, degrees, tabled):
    assert student_quantile(risk, degrees) == pytest.approx(tabled, abs=6e-4)


def test_an_interval_is_students():
    values = np.random.default_rng(0).normal(5, 2, 20)
    found, half = estimates([once({"x": x}) for x in values], None)["x"]["model"], 2.093 * values.std(ddof=1) / 20**0.5
    assert found.value == pytest.approx(values.mean())
    assert found.interval == pytest.approx((values.mean() - half, values.mean() + half), abs=1e-4)


@pytest.mark.parametrize(
    ("right", "count", "interval"), [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (20, 20, (0.8203, 1))]
)
@pytest.mark.parametrize("name", ["accuracy", "reward", "zeroed/reward/correct"])
def test_a_share_has_wilsons_interval(right, count, interval, name):
    found = estimates([once({name: i < right}) for i in range(count)], None)[name]["model"]
    assert found.interval == pytest.approx(interval, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "pair"), [("reward", (0, 2)), ("reward", (-1, 1)), ("reward", (0, 0.5)), ("x", (0, 1))]
)
def test_another_reward_or_figure_has_students(name, pair):
    half = 12.706 * (pair[1] - pair[0]) / 2
    found = estimates([once({name: value}) for value in pair], None)[name]["model"]
    assert found.interval == pytest.approx((sum(pair) / 2 - half, sum(pair) / 2 + half), abs=1e-3)


def test_a_sum_of_samples_is_not_taken_for_successes():
    rows = [{"reward": (1 - 1, 2)}, {"reward": (1 + 1, 2)}]
    assert estimates(rows, None)["reward"]["model"].interval == pytest.approx((0.5 - 6.353, 0.5 + 6.353), abs=1e-3)


def test_means_alone_never_prove_more_than_the_rows_would():
    rng = np.random.default_rng(0)
    for count in rng.integers(2, 60, 200):
        sides = ([once({"x": x}) for x in rng.choice([0, 0.5, 1], count, p=rng.dirichlet([0.5] * 3))] for _ in "ab")
        paired = difference(*sides, "x")
        assert difference_of_shares(paired.before, paired.after, count).margin >= paired.margin - 1e-12


def test_a_difference_is_paired():
    found = estimates([once({"x": i + 0.5}) for i in range(50)], [once({"x": i}) for i in range(50)])["x"]
    half = 2.0096 * math.sqrt(2 * 0.5**2 / (50 * 49))  # all of its spread is from the two imagined rows
    assert found["difference"].interval == pytest.approx((0.5 - half, 0.5 + half), abs=1e-5)
    assert np.ptp(found["model"].interval) > 5


def test_a_share_that_starts_from_ties_gains_at_most_a_half():
    ties, wrong, right = ([once({"accuracy": value})] * 32 for value in (0.5, 0, 1))
    assert difference(ties, right, "accuracy").interval[1] == 0.5
    assert difference(wrong, right, "accuracy").interval[1] == 1


@pytest.mark.parametrize("name", ["accuracy", "reward"])
def test_a_few_right_or_wrong_rows_that_do_not_change_prove_nothing(name):
    rows = [once({name: value}) for value in (0, 1, 1, 0, 1)]
    same = difference(rows, rows, name)
    assert same.margin == pytest.approx(2.7764 * math.sqrt(2 / (5 * 4)), abs=1e-3) and not same.is_slight
    losses = [once({"loss": value}) for value in (0.3, 1.7)]
    assert difference(losses, losses, "loss").interval == (0, 0)


def test_pairs_from_one_ranking_count_as_one():
    assert groups_of(["ab", "cd", "e", "db", ""]) == [0, 0, 2, 0, 4]
    pairs = [(prompt, *pair) for prompt in range(15) for pair in itertools.combinations(range(8), 2)]
    groups, ties = groups_of([(p, a), (p, b)] for p, a, b in pairs), [once({"x": 0.5})] * len(pairs)
    noise = np.random.default_rng(0).random((300, 15, 8))
    trials = [[once({"x": scores[p, a] > scores[p, b]}) for p, a, b in pairs] for scores in noise]
    by_row, by_group = ([difference(ties, rows, "x", groups=g).is_certain for rows in trials] for g in ((), groups))
    assert np.mean(by_group) <= 0.07 and np.mean(by_row) > 0.14


def test_one_row_has_no_interval():
    found = estimates([{"loss": (2.0, 1)}, {"loss": (4.0, 1), "x": (1.0, 1)}], None)
    assert found["x"]["model"].interval is None
    assert found["perplexity"]["model"].interval == pytest.approx(np.exp([3 - 12.706, 3 + 12.706]), rel=1e-3)


def draw(rng, kind, rows, effect):
    """Two models' figures on the same rows, whose true difference is `effect`."""
    if kind == "tokens":
        counts = rng.geometric(0.05, rows)
        before = rng.gamma(2, 1, rows) * counts
        sums = before, before + effect * counts + rng.normal(0, 1, rows) * counts**0.5
    else:
        counts = np.ones(rows)
        sums = np.full(rows, 0.5) if kind == "ties" else rng.random(rows) < 0.5, rng.random(rows) < 0.5 + effect
    return [[{"x": cell} for cell in zip(side.tolist(), counts.tolist(), strict=True)] for side in sums]


@pytest.mark.parametrize("kind", ["tokens", "ties", "scores"])
def test_intervals_cover_the_truth_and_the_rows_said_to_settle_it_do(kind):
    rng = np.random.default_rng(0)
    for rows, effect in ((20, 0), (100, 0), (100, 0.1)):
        intervals = [difference(*draw(rng, kind, rows, effect), "x").interval for _ in range(600)]
        assert 0.93 <= np.mean([low <= effect <= high for low, high in intervals]) <= 0.99
    effect = 0.04 if kind == "tokens" else 0.12  # which 40 rows do not settle
    trials = (difference(*draw(rng, kind, 40, effect), "x") for _ in range(50))
    rows = min(trials, key=lambda trial: abs(trial.value - effect)).rows_to_settle
    settled = [difference(*draw(rng, kind, rows, effect), "x").is_certain for _ in range(100)]
    assert 0.6 <= np.mean(settled) <= 0.95
