"""Several runs as one table: best first, with the settings in which they differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sapwood.report.figures import figure, shorten
from sapwood.report.history import History
from sapwood.report.ranking import Ranking, ranking

COLUMNS, MOST_COLUMNS = 4, 7  # of settings; beyond the first number, only those that tell more runs apart
LONGEST_CELL = 60


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[History]  # as they were given
    names: Sequence[str]
    ranking: Ranking
    columns: list[str]  # the keys that the table shows
    others: list[str]  # the rest of those that differ

    def cell(self, run: int, key: str) -> str:
        return shorten(self.runs[run].flat_settings.get(key, "-"), LONGEST_CELL)

    def lines(self) -> Iterator[str]:
        """The table, for a terminal."""
        result = self.ranking
        rows = [["", *(self.columns or ["Run"]), result.column, "Against the leader" * result.is_ranked]]
        for place in result.places:
            cells = [self.cell(place.run, key) for key in self.columns] or [self.names[place.run]]
            against = f"{place.behind.interval if place.behind else ''} {place.standing}".strip()
            value = figure(result.metric, place.value, 4) * bool(result.metric)
            rows.append([str(place.rank or ""), *cells, value, against])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def compare(runs: Sequence[History]) -> Comparison:
    names = [run.name for run in runs]
    names = [name if names.count(name) == 1 else str(run.folder) for name, run in zip(names, runs, strict=True)]
    keys = dict.fromkeys(key for run in runs for key in run.choices)
    rows = {key: [run.choices.get(key) for run in runs] for key in keys}
    # `adapter: null` says no more than that the run has no `adapter.type`.
    differing = [key for key in keys if len(set(rows[key])) > 1 and not any(k.startswith(f"{key}.") for k in keys)]
    # Two methods differ in every key that only one of them has, so those come last.
    differing.sort(key=lambda key: None in rows[key] and key != "adapter.type")
    telling: list[str] = []
    for key in differing:
        told, more = (len(set(zip(*(rows[k] for k in each), strict=True))) for each in (telling, [*telling, key]))
        telling += [key] * (more > told and len(telling) < MOST_COLUMNS)
    spare = [key for key in differing if key not in telling and None not in rows[key]]
    columns = [key for key in differing if key in telling or key in spare[: max(0, COLUMNS - len(telling))]]
    return Comparison(runs, names, ranking(runs, names), columns, [key for key in differing if key not in columns])
