"""Which of several runs is the best on the eval rows that they share, and how sure that is."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sapwood.data.wording import count
from sapwood.evaluation.figures import JUDGED, Figures, difference, means, once, wins
from sapwood.report.changes import Change
from sapwood.report.figures import figure, in_sentence
from sapwood.report.history import EVAL_PREFIX, History

# The settings that give a figure its meaning, and that runs must share for it to compare.
RELATIVE = ("method.name", "method.reference", "method.reference_free", "model.name")
TAUGHT = ("teacher", "teacher_revision", "teacher_precision", "teacher_quantization")
DIVERGENCE = ("divergence", "jsd_beta", "temperature", "on_policy")
OWN = ("data.teacher_prompt", *(f"method.{key}" for key in ("name", "loss", *TAUGHT, *DIVERGENCE)))
REWARDED = ("reward", "rollout.environment", "rollout.agent")
RENDERING = ("data", "model", "method", "rollout", "train.seed", "versions")  # and those that decide the examples
GRADED = ("data.columns", "eval.column", "eval.json_schema")
# These judge a model's own answers, so they compare under any tokenizer, template and system prompt.
OF_ANSWERS = {"reward": REWARDED, **dict.fromkeys(("class_accuracy", "tool_call_accuracy", "json_accuracy"), GRADED)}
OF_ANSWERS |= dict.fromkeys(("valid_schema", "valid_json", "exact_match", "f1", "rougeL"), GRADED)
MEANING = OF_ANSWERS | {"reward_accuracy": RELATIVE, "balanced_accuracy": RELATIVE, "loss": OWN}
ELSEWHERE = "To compare two of them, run `sapwood eval model=RUN eval.baseline=OTHER data=ROWS`."
NOISE, TWIN = "within noise", "another seed"


@dataclass(frozen=True)
class Place:
    run: int  # its index
    value: float | None = None
    rank: int | None = None
    behind: Change | None = None  # from the leader's figure to its own
    standing: str = ""  # in words


@dataclass(frozen=True)
class Ranking:
    headline: str
    detail: str
    metric: str
    column: str  # the metric's title
    places: Sequence[Place]  # of every run, the best first
    is_certain: bool = False

    @property
    def is_ranked(self) -> bool:
        return self.places[0].rank is not None


def ranking(runs: Sequence[History], names: Sequence[str]) -> Ranking:
    """Of each run's latest eval pass. A run that has none, or that has diverged, comes last and takes no part."""
    passes = (run.eval_at(max(run.curves.measured, default=0)) for run in runs)
    latest = {index: each for index, each in enumerate(passes) if each}
    if len(runs) == 1:
        return _unranked(runs, "There is only one.")
    if not any(run.curves.measured for run in runs):
        return _unranked(runs, "None has eval rows: set data.eval or data.eval_fraction.")
    if len(latest) < 2:
        lacking = [name for index, name in enumerate(names) if index not in latest]
        return _unranked(runs, f"There are no figures for each eval row of {_several(lacking)}.")
    has_same_tokens = len({(each.key, len(each.rows)) for each in latest.values()}) == 1
    if not has_same_tokens and len({(each.asked or each.key, len(each.rows)) for each in latest.values()}) > 1:
        cause = "Other models or prompts can be ranked on the same rows, with a reward or eval.metrics."
        if len({run.setting("train.seed") for run in runs if run.setting("data.eval_fraction")}) > 1:
            cause = "Each train.seed holds out other rows, unless data.eval names them."
        return _unranked(runs, f"They were measured on different eval rows, or on different tokens of them. {cause}")
    tables = {index: [_with_accuracy(row) for row in each.rows] for index, each in latest.items()}
    figures = {index: means(table) for index, table in tables.items()}
    candidates = JUDGED if has_same_tokens else OF_ANSWERS
    if (metric := next((name for name in candidates if _compares(name, runs, figures)), None)) is None:
        return _unranked(runs, "They have no eval figure that means the same in all of them.")
    if metric == "reward" and len({each.code for each in latest.values()} - {""}) > 1:
        return _unranked(runs, "The reward's code was edited between them.")
    values = _best_first(metric, {index: each[metric] for index, each in figures.items()})
    leader, *others = values
    picks = math.comb(len(values), 2)  # any of them might have come first
    groups = min((each.groups for each in latest.values()), key=lambda groups: len(set(groups)))
    twins, spread = _seeds(runs, values, leader)
    places = [Place(leader, values[leader], 1)]
    for rank, run in enumerate(others, 2):
        gap = difference(tables[leader], tables[run], metric, picks, groups)
        behind = Change(metric, values[leader], values[run], gap)
        is_noise = behind.is_open or (behind.tone != "level" and abs(values[leader] - values[run]) <= (spread or 0))
        places.append(
            Place(run, values[run], rank, behind, TWIN if run in twins else NOISE if is_noise else behind.tone)
        )
    places += [Place(run, standing="no figure") for run in range(len(runs)) if run not in values]

    allowance = f", which allow for picking the best of {len(values)}" * (picks > 1)
    detail = f"By eval {in_sentence(metric)} on the same {count(len(tables[leader]), 'row')}, "
    detail += f"with 95% intervals{allowance}."
    if spread is not None:
        detail += f" Runs that differ only in train.seed are up to {figure(metric, spread)} apart."
    if _rows_were_edited(runs):
        detail += " Their training rows differ too, since the data's files were edited between them."
    headline, more, is_certain = _conclusion(places, names, has_seeds=spread is not None)
    return Ranking(headline, f"{detail} {more}".strip(), metric, f"Eval {in_sentence(metric)}", places, is_certain)


def _conclusion(places: Sequence[Place], names: Sequence[str], *, has_seeds: bool) -> tuple[str, str, bool]:
    leader = names[places[0].run]
    others = [place for place in places if place.behind and place.standing != TWIN]
    rivals = [place for place in others if place.standing != "worse"]
    tied = _several([names[place.run] for place in rivals])
    if not others:
        return "These runs differ only in their seed.", "", False
    if not rivals and has_seeds:
        return f"The settings of {leader} are the best.", "", True
    if not rivals:
        return f"{leader} is the best.", "They do not cover a lucky seed. To see that too, sweep train.seed.", True
    if all(place.standing == "level" for place in rivals):
        return f"{leader} is level with {tied}.", "", False
    advice = next((each.behind.what_would_settle for each in rivals if each.behind and each.behind.is_open), "")
    headline = "The lead is within noise, so it is not certain which run is the best."
    return headline, f"The lead of {leader} over {tied} may be chance. {advice}", False


def _seeds(runs: Sequence[History], values: Mapping[int, float], leader: int) -> tuple[list[int], float | None]:
    """The runs that are the leader with another seed, and the widest gap that a seed alone has made between any."""
    families = defaultdict(list)
    for run in values:
        families[frozenset(item for item in runs[run].choices.items() if item[0] != "train.seed")].append(run)
    seeded = [each for each in families.values() if len({runs[run].setting("train.seed") for run in each}) > 1]
    spread = max((abs(values[each[0]] - values[each[-1]]) for each in seeded), default=None)
    return next((each for each in seeded if leader in each), []), spread


def _rows_were_edited(runs: Sequence[History]) -> bool:
    """Whether the same settings have given other examples."""
    fingerprints = defaultdict(set)
    for run in runs:
        fingerprints[repr([run.setting(key) for key in RENDERING])].add(run.data)
    return any(len(each - {""}) > 1 for each in fingerprints.values())


def _best_first(metric: str, values: Mapping[int, float]) -> dict[int, float]:
    finite = (item for item in values.items() if math.isfinite(item[1]))
    return dict(sorted(finite, key=lambda item: -JUDGED[metric] * item[1]))


def _several(names: Sequence[str]) -> str:
    return " and ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} others"


def _unranked(runs: Sequence[History], cause: str) -> Ranking:
    """The table is still put in the order of a figure that they share, if there is one."""
    headline = "These runs cannot be ranked."
    for prefix, source in ((EVAL_PREFIX, "Eval"), ("", "Training")):
        figures = {index: _latest(run, prefix) for index, run in enumerate(runs) if run.curves.step}
        if metric := next((name for name in JUDGED if _compares(name, runs, figures)), None):
            values = _best_first(metric, {index: each[metric] for index, each in figures.items()})
            places = [Place(run, values.get(run)) for run in dict.fromkeys([*values, *range(len(runs))])]
            order = f"They are in the order of their {source.lower()} {in_sentence(metric)}, which proves no lead."
            return Ranking(headline, f"{cause} {order} {ELSEWHERE}", metric, f"{source} {in_sentence(metric)}", places)
    return Ranking(headline, f"{cause} {ELSEWHERE}", "", "", [Place(run) for run in range(len(runs))])


def _latest(run: History, prefix: str) -> dict[str, float]:
    last = max(run.curves.measured, default=0) if prefix else run.curves.step
    curves = {name: curve for name in JUDGED if (curve := run.curves[prefix + name])}
    return {name: curve.end if curve.steps[-1] == last else math.nan for name, curve in curves.items()}


def _with_accuracy(row: Figures) -> Figures:
    """As `sapwood eval` has it. Unlike a method's own accuracy, it depends on no reference."""
    if "balanced_accuracy" in row or not {"logprob_chosen", "logprob_rejected"} <= row.keys():
        return row
    return row | once({"accuracy": wins(row["logprob_chosen"][0] - row["logprob_rejected"][0])})


def _compares(metric: str, runs: Sequence[History], figures: Mapping[int, dict[str, float]]) -> bool:
    values = [each[metric] for each in figures.values() if metric in each]
    is_measured = len(values) == len(figures) and sum(map(math.isfinite, values)) > 1
    is_ranked_otherwise = metric == "loss" and any("reward_accuracy" in each for each in figures.values())
    # With no balanced accuracy, KTO's eval rows have one label, and making every completion likelier would win.
    is_one_sided = metric == "reward_accuracy" and runs[0].setting("method.name") == "kto"
    keys = MEANING.get(metric, ())
    is_alike = all(run.setting(key) == runs[0].setting(key) for run in runs for key in keys)
    return is_measured and is_alike and not (is_ranked_otherwise or is_one_sided)
