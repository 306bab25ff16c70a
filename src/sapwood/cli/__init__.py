"""The commands. Each imports what it needs when it runs, so that `--help` and mistakes in settings are quick."""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sapwood

if TYPE_CHECKING:
    from sapwood.config.root import Config

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="A settings file, then overrides read as YAML."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines, one for each input row.")]


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Post-training for language models, on trees of tokens."""
    if version:
        print(sapwood.__version__)
        raise typer.Exit


@app.command()
def train(settings: Settings = None) -> None:
    """Train a model. The same command again resumes.

    \b
    sapwood train method=dpo model=org/model data=pairs.jsonl output=runs/first
    sapwood train run.yaml train.steps=4 method.beta=0.05
    """
    sapwood.train(_config(settings))


@app.command()
def inspect(settings: Settings = None, as_json: AsJson = False) -> None:
    """Show what would be trained, loading no weights.

    \b
    sapwood inspect model=org/model data=chats.jsonl
    """
    config = _config(settings)
    from rich.console import Console

    from sapwood.report import inspection
    from sapwood.report.terminal import terminal
    from sapwood.training.run import prepare_data

    with terminal():
        data = prepare_data(config, allow_empty=True)
        if as_json:
            _print_json(inspection.json_rows(data))
        else:
            inspection.show(data, Console())


@app.command()
def score(settings: Settings = None, as_json: AsJson = False) -> None:
    """Give each row's log-probabilities: one sum over the trained tokens for each reply.

    \b
    sapwood score model=runs/first data=pairs.jsonl --json
    """
    config = _config(settings)
    from sapwood.report.terminal import terminal
    from sapwood.training.score import score

    with terminal() as listener:
        rows = score(config, listener)
        if as_json:
            return _print_json(rows)
        for row in rows:
            sums = "  ".join(f"{value:10.3f}" for value in row["logprobs"] or ()) or "   dropped"
            print(f"row {row['row']:<6}{sums}", flush=True)
    return None


def _config(arguments: list[str] | None) -> "Config":
    from sapwood.config.load import from_arguments

    return from_arguments(arguments or [])


def _print_json(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        print(json.dumps(row), flush=True)


def main() -> None:
    try:
        app(prog_name="sapwood")
    except sapwood.SapwoodError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
