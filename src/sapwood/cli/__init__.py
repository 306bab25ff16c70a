"""The commands. Each imports what it needs when it runs, so that `--help` and mistakes in settings are quick."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sapwood
from sapwood.cli import cache
from sapwood.errors import memory_errors_explained
from sapwood.report.figures import inert
from sapwood.runtime.heap import importing, owning_the_process

if TYPE_CHECKING:
    from sapwood.config.root import Config

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(cache.app, name="cache")

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="A settings file, then overrides read as YAML."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON Lines, one for each input row.")]


class Format(StrEnum):
    safetensors = "safetensors"
    gguf = "gguf"


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Post-training for language models, on trees of tokens."""
    if version:
        print(sapwood.__version__)
        raise typer.Exit


@app.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
def train(
    context: typer.Context,
    settings: Settings = None,
    show_help: Annotated[bool, typer.Option("--help", help="Show this, or the settings of a method.")] = False,
) -> None:
    """Train a model. The same command again resumes.

    \b
    sapwood train method=dpo model=org/model data=pairs.jsonl output=runs/first
    sapwood train run.yaml train.steps=4 method.beta=0.05
    sapwood train run.yaml "train.learning_rate=[1e-5,1e-4]"
    """
    from sapwood.config.sweep import settings_with_sweep

    if show_help:
        from sapwood.cli.help import train_help
        from sapwood.report.stdout import write_text

        return write_text(train_help(context.get_help(), settings or []) + "\n")
    if flags := [argument for argument in settings or () if argument.startswith("-") and not Path(argument).is_file()]:
        from sapwood.config.explain import explain_flag

        method = next((each.removeprefix("method=") for each in settings or () if each.startswith("method=")), "")
        raise sapwood.SapwoodError(explain_flag(flags[0], list(sapwood.Config.known_keys(method))))
    sapwood.train(settings_with_sweep(settings or []))
    return None


@app.command()
def plan(
    settings: Settings = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Say whether a run will fit in memory (VRAM) and on the disk, loading no weights.

    \b
    sapwood plan method=sft model=org/model data=chats.jsonl plan.memory=24GB
    """
    from sapwood.config.plan import plan_config

    config = plan_config(settings or [])
    with importing():
        from sapwood.report.plan import show

    show(config, as_json)


@app.command()
def inspect(settings: Settings = None, as_json: AsJson = False) -> None:
    """Show what would be trained, loading no weights.

    \b
    sapwood inspect model=org/model data=chats.jsonl
    """
    config = _config(settings)
    with importing():
        from rich.console import Console

        from sapwood.data.prepare import prepare_data
        from sapwood.report import inspection
        from sapwood.report.terminal import terminal

    with terminal():
        data = prepare_data(config, allow_empty=True)
        if as_json:
            _print_json(inspection.json_rows(data, config))
        else:
            inspection.show(data, Console(), config)


@app.command()
def score(settings: Settings = None, as_json: AsJson = False) -> None:
    """Give each row's log-probabilities: one sum over the trained tokens for each completion.

    \b
    sapwood score model=runs/first data=pairs.jsonl --json
    """
    config = _config(settings)
    with importing():
        from sapwood.evaluation.score import score
        from sapwood.report.terminal import terminal

    with terminal() as callback:
        rows = score(config, callback)
        if as_json:
            return _print_json(rows)
        for row in rows:
            sums = "  ".join(f"{value:10.3f}" for value in row["logprobs"] or ()) or "   dropped"
            print(f"row {row['row']:<6}{sums}", flush=True)
    return None


@app.command(name="eval")
def evaluate(
    settings: Settings = None,
    as_json: AsJson = False,
    summary: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table as JSON.")] = None,
) -> None:
    """Give a model's eval metrics, with confidence intervals.

    \b
    sapwood eval model=runs/first data=pairs.jsonl eval.baseline=org/model
    sapwood eval model=runs/first data=questions.jsonl reward=number eval.metrics=f1,rouge
    """
    from sapwood.api import check_summary
    from sapwood.config.inference import eval_config

    config = eval_config(settings or [])
    if summary:
        check_summary(summary)
    with importing():
        from sapwood.evaluation.evaluate import evaluate
        from sapwood.report import evaluation
        from sapwood.report.terminal import terminal

    with terminal() as callback:
        result = evaluate(config, callback)
    if as_json:
        _print_json(result.lines)
    evaluation.show(result, stderr=as_json)
    if summary:
        evaluation.write_summary(result, summary)


@app.command()
def generate(settings: Settings = None, as_json: AsJson = False) -> None:
    """Answer a prompt or a file of prompts, or chat. It is greedy by default.

    \b
    sapwood generate model=runs/first
    sapwood generate model=runs/first prompt="Name a colour." rollout.temperature=0.7
    sapwood generate model=runs/first data=prompts.jsonl --json
    """
    from sapwood.config.inference import generate_config

    config = generate_config(settings or [])
    with importing():
        from sapwood.cli import prompts

    prompts.generate(config, as_json)


@app.command()
def serve(settings: Settings = None) -> None:
    """Serve a model or a run through an OpenAI-compatible API.

    \b
    sapwood serve model=runs/first serve.port=8000
    """
    from sapwood.config.serve import serve_config

    config = serve_config(settings or [])
    with importing():
        from sapwood.report.terminal import terminal
        from sapwood.serving.run import serve

    with terminal() as callback:
        serve(config, callback.note)


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run's folder.")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    format: Annotated[Format, typer.Option(help="GGUF is for Ollama and llama.cpp.")] = Format.safetensors,
    quantize: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Of a GGUF: f32, f16, bf16, q8_0, or a k-quant such as q4_k_m.")
    ] = None,
    precision: Annotated[Precision | None, typer.Option(help="Of the weights. By default it is the run's.")] = None,
    adapter_only: Annotated[bool, typer.Option("--adapter-only", help="Write the adapter, unmerged.")] = False,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Also upload it to this Hub repository.")] = None,
    branch: Annotated[str | None, typer.Option(metavar="NAME", help="Push to this branch.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
) -> None:
    """Write a standalone model, with adapters merged.

    \b
    sapwood export runs/first --to my-model
    sapwood export runs/first --to my-model --format gguf --quantize q8_0
    """
    kind: dict[str, Any] = {"format": format.value, "quantize": quantize, "precision": precision and precision.value}
    sapwood.export(run, to, **kind, adapter_only=adapter_only, push=push, branch=branch, public=public)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run, several to compare, or a sweep.")],
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="The file to write.")] = None,
) -> None:
    """Write a run's report.html, or compare runs in ./report.html.

    \b
    sapwood report runs/first
    sapwood report runs/first runs/second --to comparison.html
    """
    from sapwood.report.page import report
    from sapwood.report.stdout import write_text

    write_text(f"{report(runs, to)}\n")


@app.command()
def doctor(
    settings: Settings = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON, for a bug report.")] = False,
) -> None:
    """Check each fast path on this machine's device against a plain forward pass, and time it.

    \b
    sapwood doctor
    sapwood doctor model=org/model model.precision=fp32 --json
    """
    from sapwood.config.inference import doctor_config

    config = doctor_config(settings or [])
    from dataclasses import asdict

    from sapwood.evaluation.doctor import examine, machine
    from sapwood.report.doctor import show
    from sapwood.report.terminal import terminal

    with terminal():
        about, findings = machine(config), list(examine(config))
    agrees = all(finding.agrees for finding in findings)
    if as_json:
        _print_json([about | {"paths": list(map(asdict, findings)), "agrees": agrees}])
    else:
        show(about, findings)
    raise typer.Exit(0 if agrees else 1)


def _config(arguments: list[str] | None) -> "Config":
    from sapwood.config.load import from_arguments

    return from_arguments(arguments or [])


def _print_json(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        print(json.dumps(row), flush=True)


def _refuse_method_as_command(word: str) -> None:
    """`trl sft` is how TRL starts a run."""
    if word.isidentifier() and word not in typer.main.get_group(app).commands:
        from sapwood.config.methods import METHODS

        if word in METHODS:
            raise sapwood.SapwoodError(f"{word} is a method, not a command. Run `sapwood train method={word}`.")


def main() -> None:
    # Wherever torchao is installed, transformers imports it, and it reports on kernels that no run needs.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        _refuse_method_as_command("".join(sys.argv[1:2]))
        with memory_errors_explained(), owning_the_process():
            app(prog_name="sapwood")
    except sapwood.SapwoodError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # torchrun ends this process once the first has spoken, so the message shows once
        print(f"Error: {inert(str(error))}", file=sys.stderr)
        sys.exit(2)
