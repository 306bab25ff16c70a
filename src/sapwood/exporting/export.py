"""`sapwood export`. The folder appears only once the weights that it holds have given the trained model's logits."""

import gc
import logging
import math
import shlex
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import validate_repo_id
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from sapwood.config.inference import GenerateConfig
from sapwood.config.load import read_file
from sapwood.config.model import ModelSettings
from sapwood.config.push import PushSettings
from sapwood.data.prepare import load_renderer
from sapwood.data.templates import Renderer
from sapwood.errors import SapwoodError, memory_errors_explained, suggest
from sapwood.exporting.card import model_card
from sapwood.exporting.gguf_model import (
    FILE,
    K_QUANTS,
    architecture_of,
    check_type,
    model_metadata,
    round_weights,
    write_gguf,
)
from sapwood.exporting.gguf_tokenizer import tokenizer_metadata
from sapwood.exporting.merge import merged
from sapwood.exporting.ollama import modelfile, prepare_for_import
from sapwood.exporting.push import push_folder
from sapwood.hub.latent_record import LatentRecord
from sapwood.hub.parts import load_config
from sapwood.hub.source import resolve
from sapwood.models.load import Loaded, auto_class, is_classifier, load, load_base
from sapwood.models.quantize import DTYPES, exact_placement
from sapwood.models.save import write_model
from sapwood.models.vision import sample_image
from sapwood.runtime.device import Placement, place
from sapwood.runtime.files import atomic
from sapwood.training.events import Callback
from sapwood.training.folder import RunFolder

logger = logging.getLogger(__name__)

PROBE = "The export is checked on this sentence: 12 red cats, 345 blue dogs and a question. What comes next?"
# The difference allowed between the logits, relative to their spread.
EXACT, ROUNDED = 1e-3, 0.1
FORMATS = ("safetensors", "gguf")
CPU = exact_placement(None)


@dataclass(frozen=True)
class _Source:
    config: GenerateConfig
    settings: dict[str, Any]  # for the card
    metrics: list[dict[str, Any]]


@dataclass(frozen=True)
class _Probe:
    """The trained model's logits on a fixed sentence, which an export must give too."""

    ids: Tensor
    images: bool  # whether a model that takes them is also shown one
    logits: Tensor
    effect: float  # how far the adapter moves them
    placement: Placement
    is_rounded: bool  # by the quantisation that it was trained under

    @classmethod
    def of(cls, config: GenerateConfig, renderer: Renderer, *, images: bool) -> tuple[Loaded, "_Probe"]:
        quantization = resolve(config.model).settings.quantization
        # A model that trained on a GPU only because it was quantised would not fit there once it is not.
        placement = exact_placement(quantization)
        trained = load(config.model, placement, config.adapter, classifier=is_classifier(config.model))
        ids = torch.tensor([renderer.tokenizer.encode(PROBE) + list(renderer.stop_ids)])
        logits, effect = _logits(trained.model, ids, images), math.inf
        if trained.adapter:
            with warnings.catch_warnings(action="ignore"), trained.adapter.peft.disable_adapter():
                effect = _difference(_logits(trained.model, ids, images), logits)
        # int8 also rounds the activations, and 4-bit layers may multiply in bf16.
        rounds = placement != CPU or bool(quantization and (quantization.type == "int8" or quantization.compute))
        return trained, cls(ids, images, logits, effect, placement, rounds)

    def check(self, model: PreTrainedModel, kind: str, exact_flag: str) -> float:
        """How far the logits of `model`, whose weights were stored as `kind`, are from these."""
        difference, is_exact = _difference(_logits(model, self.ids, self.images), self.logits), kind in ("fp32", "f32")
        if not difference <= (EXACT if is_exact and not self.is_rounded else ROUNDED):
            raise SapwoodError(
                f"Nothing was exported: reloaded, the model's logits differ from the trained model's by "
                f"{difference:.2%}. Try {'' if is_exact else f'{exact_flag} or '}--adapter-only."
            )
        if difference > self.effect / 2 and not is_exact:
            logger.warning(
                "Rounding to %s moves the logits by %.1e, and the adapter itself by only %.1e, so much of it may be "
                "lost. To keep it, export with %s or --adapter-only.",
                *(kind, difference, self.effect, exact_flag),
            )
        return difference


@memory_errors_explained()
def export(
    run: str,
    to: Path,
    *,
    precision: str | None,
    adapter_only: bool,
    push: str | None,
    public: bool,
    callback: Callback,
    format: str = "safetensors",
    quantize: str | None = None,
    branch: str | None = None,
) -> None:
    quantize = quantize and str(quantize).lower()  # llama.cpp writes Q4_K_M
    _check(to, precision, adapter_only, format, quantize)
    target, source = _target(push, branch, public), _open(run)
    model = source.config.model
    renderer = load_renderer(model, source.config.data)
    precision = "fp32" if adapter_only else precision or place(model).precision
    with atomic(to.absolute()) as draft:
        draft.mkdir(parents=True)
        if format == "gguf":
            kind, library = quantize or {"fp32": "f32"}.get(precision, precision), "gguf"
            check = _write_gguf(source.config, renderer, kind, draft)
        else:
            kind, library = precision, "peft" if adapter_only else "transformers"
            check = _write_safetensors(source.config, renderer, kind, adapter_only, draft)
        card = model_card(to.absolute().name, resolve(model), source.settings, source.metrics, check, library)
        (draft / "README.md").write_text(card, encoding="utf-8")
    callback.note(f"Exported to {to}, in {kind}. {check}")
    if format == "gguf":
        callback.note(f"To run it: ollama create NAME -f {shlex.quote(str(to / 'Modelfile'))} && ollama run NAME")
    if target:
        callback.note(push_folder(to, target))


def _write_safetensors(config: GenerateConfig, renderer: Renderer, precision: str, bare: bool, folder: Path) -> str:
    """With `bare`, the adapter alone. Returns a sentence on how it was checked."""
    model, tokenizer = config.model, renderer.tokenizer_to_save(())
    trained, probe = _Probe.of(config, renderer, images=True)
    if bare and trained.adapter is None:
        raise SapwoodError(f"{model.name} is a full model, with no adapter. Remove --adapter-only.")
    reader = "Sapwood's scalar head" if hasattr(trained.model, "replaced_head") else "plain transformers"
    if bare:
        write_model(trained.model, trained.adapter, tokenizer, renderer.stop_ids, folder)
    del trained
    gc.collect()
    if not bare:
        write_model(
            merged(model, config.adapter, CPU).to(DTYPES[precision]), None, tokenizer, renderer.stop_ids, folder
        )
        if architecture_of(load_config(model)) and not is_classifier(model):
            prepare_for_import(folder, tokenizer, renderer.stop_ids)
    reloaded = _reload(folder, model, probe.placement if bare else CPU, bare)
    difference = probe.check(reloaded, precision, "--precision fp32")
    return f"Reloaded with {reader}, its logits are within {difference:.1e} of the trained model's."


def _write_gguf(config: GenerateConfig, renderer: Renderer, kind: str, folder: Path) -> str:
    """Returns a sentence on how it was checked."""
    settings, tokenizer, stop_ids = config.model, renderer.tokenizer_to_save(()), renderer.stop_ids
    if is_classifier(settings):
        raise SapwoodError(f"{settings.name} is a reward model, which writes no text. Export without --format gguf.")
    if (latent := LatentRecord.load(settings)) and latent.slots:
        raise SapwoodError(f"{settings.name} reasons in latents, and llama.cpp cannot. Export without --format gguf.")
    metadata = model_metadata(load_config(settings)) | tokenizer_metadata(tokenizer, stop_ids, renderer.vocabulary_size)
    content = modelfile(f"./{FILE}", tokenizer, stop_ids, adds_bos=metadata["tokenizer.ggml.add_bos_token"])
    (folder / "Modelfile").write_text(content, encoding="utf-8", newline="\n")
    probe = _Probe.of(config, renderer, images=False)[1]
    gc.collect()
    model = merged(settings, config.adapter, CPU)
    write_gguf(model, metadata, kind, folder / FILE)
    if kind in K_QUANTS:
        difference = probe.check(model, "f32", "")
        return f"Before llama-quantize, its logits were within {difference:.1e} of the trained model's."
    round_weights(model, kind)
    difference = probe.check(model, kind, "--quantize f32")
    return f"With the weights that it holds, the logits are within {difference:.1e} of the trained model's."


def _check(to: Path, precision: str | None, adapter_only: bool, format: str, quantize: str | None) -> None:
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise SapwoodError(f"{to} exists and is not empty, and is never overwritten. Give --to another folder.")
    if adapter_only and precision:
        raise SapwoodError("An adapter is written in fp32, so --adapter-only would ignore --precision. Remove it.")
    if format not in FORMATS:
        raise SapwoodError(f"--format {format} is not a format that Sapwood writes. {suggest(str(format), FORMATS)}")
    if format == "gguf" and adapter_only:
        raise SapwoodError("A GGUF holds the whole model, with its adapter merged. Remove --adapter-only.")
    if format == "gguf" and precision:
        raise SapwoodError("--precision is for safetensors. Give a GGUF's type as --quantize f32 or bf16.")
    if quantize is not None:
        if format != "gguf":
            raise SapwoodError("--quantize is for GGUF. Add --format gguf, or remove it.")
        check_type(quantize)


def _target(push: str | None, branch: str | None, public: bool) -> PushSettings | None:
    if not push:
        if public or branch:
            raise SapwoodError(
                f"--{'public' if public else 'branch'} is for --push. Add --push USER/NAME, or remove it."
            )
        return None
    try:
        validate_repo_id(push)
    except ValueError as error:
        raise SapwoodError(f"--push {push} is not a Hub id. Write it as USER/NAME.") from error
    return PushSettings(repo=push, branch=branch or None, public=public)


def _open(run: str) -> _Source:
    """A run, a file of settings such as a merge's, or any model."""
    path = Path(run)
    if path.is_file():
        config = GenerateConfig(**read_file(path))
        if config.method is not None:
            raise SapwoodError(f"{run} holds a training's settings, not its result. Export that run's folder.")
        return _Source(config, config.model_dump(mode="json", include={"model", "adapter"}), [])
    if path.name in ("model", "best") and (path.parent / "status.json").is_file():
        folder = RunFolder(path.parent)
        if last := folder.step_in_best() if path.name == "best" else folder.status().finished and folder.status().steps:
            return _trained(run, folder, last)
    if not ((path / "config.yaml").is_file() or (path / "status.json").is_file()):
        return _Source(GenerateConfig(model=run), {"model": {"name": run}}, [])
    if (path / "status.json").is_file() and not RunFolder(path).status().finished:
        raise SapwoodError(
            f"The run {run} has not finished. Resume it, or export {path / 'model'} if it has an earlier one."
        )
    source = _trained(run, folder := RunFolder(path), math.inf)
    if (path / "status.json").is_file() and (best := folder.step_in_best()) not in (None, folder.status().steps):
        logger.warning("This is the last step's model. For that of step %d, the best, export %s.", best, folder.best)
    return source


def _trained(name: str, folder: RunFolder, last: float) -> _Source:
    """The model `name`, which a run made by the step `last`."""
    settings = read_file(folder.path / "config.yaml")
    kept = {key: settings["model"][key] for key in ("precision", "trust_remote_code")}
    metrics = [line for line in folder.metrics() if line["step"] <= last]
    return _Source(GenerateConfig(model={"name": name, **kept}), settings, metrics)


def _reload(folder: Path, model: ModelSettings, placement: Placement, adapter_only: bool) -> PreTrainedModel:
    classifier = is_classifier(model)
    if adapter_only:
        with warnings.catch_warnings(action="ignore"):
            return PeftModel.from_pretrained(load_base(model, placement, classifier=classifier), folder).eval()
    auto = auto_class(load_config(model), classifier=classifier)
    options = {"attn_implementation": "eager", "trust_remote_code": model.trust_remote_code}
    return auto.from_pretrained(folder, dtype=placement.dtype, **options).to(placement.device)


@torch.no_grad()
def _logits(model: PreTrainedModel, ids: Tensor, images: bool) -> Tensor:
    ids = ids.to(model.device)
    if model.can_generate():
        inputs = [{"input_ids": ids}]
        if images and (sample := sample_image(model)):  # text alone would not show what became of the vision encoder
            inputs.append(sample.among(ids[0].cpu()))
        on_device = [{name: tensor.to(model.device) for name, tensor in each.items()} for each in inputs]
        logits = torch.cat([model(**each, use_cache=False).logits[0].float().cpu() for each in on_device])
        return logits - logits.mean(-1, keepdim=True)  # a shift changes no probability, and would hide a difference
    return (
        torch.cat([model(input_ids=ids[:, :end], use_cache=False).logits for end in range(1, ids.shape[1], 3)])
        .float()
        .cpu()
    )


def _difference(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-12)).item()
