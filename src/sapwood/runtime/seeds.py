"""Random streams named by what they are for, so that no result depends on the order of the draws."""

from sapwood.runtime.files import digest


def derive(seed: int, *purpose: int | str) -> int:
    """A 63-bit seed for one purpose, such as `derive(seed, "reply", step, row, branch)`."""
    return int(digest(*map(str, (seed, *purpose))), 16) >> 65
