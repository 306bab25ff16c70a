"""What `sapwood doctor` found, as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from sapwood.data.wording import count, printable
from sapwood.evaluation.doctor import Finding


def show(machine: Mapping[str, Any], findings: Sequence[Finding]) -> None:
    console, device = Console(width=200, markup=False, highlight=False, emoji=False), machine["device"]
    details = count(device["threads"], "thread") if device["type"] == "cpu" else _gpu(device)
    console.print(", ".join(f"{name} {version}" for name, version in machine["versions"].items()), soft_wrap=True)
    console.print(f"Device: {device['name'] or 'CPU'}, {details}")
    console.print(f"Model: {printable(machine['model'])}, in {machine['precision']}\n", soft_wrap=True)
    figures = (Column(name, justify="right") for name in ("Error", "Tokens/s", "Plain", "Speed-up"))
    table = Table("Path", "Agrees", *figures, box=None, pad_edge=False)
    for each in findings:
        fast, plain = each.tokens_per_second, each.plain_tokens_per_second
        speeds = [f"{fast:,.0f}", "out of memory", "-"] if fast else ["-"] * 3
        if fast and plain:
            speeds[1:] = f"{plain:,.0f}", f"{fast / plain:.1f}x"
        table.add_row(
            each.path, "yes" if each.agrees else "NO", "-" if each.error is None else f"{each.error:.1e}", *speeds
        )
    console.print(table)
    console.print()
    for each in findings:
        if each.note:
            console.print(f"{each.path}: {printable(each.note).rstrip('.')}.", soft_wrap=True)
    if all(each.agrees for each in findings):
        console.print("Every fast path agrees with a plain forward pass.")
    else:
        console.print("Not every fast path works here. For a bug report, run the same command with --json.")


def _gpu(device: Mapping[str, Any]) -> str:
    memory, gpus = f"{device['memory'] / 2**30:.0f} GiB", count(device["count"], "GPU")
    return f"{memory}, compute capability {device['capability']}, CUDA {device['cuda']}, the first of {gpus}"
