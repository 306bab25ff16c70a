"""Seeded choices: which examples are held out, and how often each of the others goes into the mix."""

import numpy as np

from sapwood.config.data import Source
from sapwood.data.table import Examples, Indices, Table
from sapwood.errors import SapwoodError

_HOLD_OUT, _MIX = 0, 1


def _generator(seed: int, *purpose: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, *purpose])


def hold_out(table: Table, fraction: float, seed: int) -> Examples:
    """At least one example, and never all. It is drawn before mixing, so no repeat of it is trained."""
    if len(table.units) == 1:
        raise SapwoodError("data.eval_fraction needs two usable examples, and there is one. Add rows, or remove it.")
    count = min(max(1, round(fraction * len(table.units))), len(table.units) - 1)
    return Examples(table, np.sort(_generator(seed, _HOLD_OUT).permutation(table.units)[: max(count, 0)]))


def mix(table: Table, seed: int, without: Indices | None = None) -> Examples:
    """Source after source: its whole passes, and then a sample of it in file order."""
    chosen = [np.empty(0, np.int64)]
    for position, part in enumerate(table.parts):
        units = table.units_of(position)
        units = units if without is None else np.setdiff1d(units, without)
        if len(units):
            passes, rest = divmod(_amount(part.rows.settings, len(units)), len(units))
            sample = _generator(seed, _MIX, position).permutation(units)[:rest]
            chosen += [np.tile(units, passes), np.sort(sample)]
    return Examples(table, np.concatenate(chosen))


def _amount(source: Source, available: int) -> int:
    if source.rows is not None:
        return source.rows
    return available if source.times is None else max(1, round(source.times * available))
