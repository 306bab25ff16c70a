"""Works out where a model's parts are, from a Hub id, a folder, an adapter or a run."""

import json
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.config.model import ModelSettings
from sapwood.config.overrides import deep_merge
from sapwood.config.sweep import SWEEP_FILE
from sapwood.errors import SapwoodError
from sapwood.hub.fetch import fetch
from sapwood.hub.repository import Repository, find
from sapwood.runtime.saved_model import check_model

if TYPE_CHECKING:  # model code takes seconds to import, and `inspect` needs none
    from transformers import PreTrainedModel

ADAPTER_CONFIG = "adapter_config.json"
BASE_FILE = "base_model.json"  # beside a saved adapter: how its base was loaded when it was trained
BASE_KEYS = {"name", "revision", "quantization", "config", "config_overrides"}
# The config, the tokenizer, the templates and the processor.
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.spm", "tokenizer*", "vocab*", "bpe.codes")
# In the order in which transformers looks for them.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")

Model = str | ModelSettings
"""A bare name stands for that model with no other setting."""


@dataclass(frozen=True)
class Place:
    path: str  # a folder, or a Hub id
    revision: str | None = None
    commit: str | None = None  # what a Hub id stood for when it was looked up
    adapter: Path | None = None  # the folder, if this is an adapter

    @property
    def repository(self) -> Repository | None:
        return None if Path(self.path).exists() else find(self.path, self.revision)

    def folder(self, *, weights: bool = False) -> Path:
        """Where its files are on this machine: all the small ones, and the weights if they are asked for."""
        if (repository := self.repository) is None:
            return Path(self.path)
        # The weights come last, so a copy that has them is whole, whenever its download was broken off.
        repository.download(filter(_is_small, repository.files))
        if weights:
            repository.download(fetch("weights", self.path, lambda: _weight_files(repository)))
        return repository.folder


def _is_small(file: str) -> bool:
    if "/" in file:
        return fnmatch(file, "additional_chat_templates/*.jinja")
    return file != "trainer_state.json" and any(fnmatch(file, pattern) for pattern in SMALL_FILES)


def _weight_files(repository: Repository) -> set[str]:
    named = json.loads((repository.folder / "config.json").read_bytes()).get("transformers_weights")
    name = next((name for name in (named, *WEIGHTS) if name in repository.files), None)
    if name is None and repository.is_listed:
        raise SapwoodError(f"The model {repository.name} has no weights that transformers loads. Name another model.")
    if name is None:
        raise SapwoodError(f"The cached copy of the model {repository.name} has no weights. Run it once with the Hub.")
    if name.endswith(".json"):
        return set(json.loads((repository.folder / name).read_bytes())["weight_map"].values())
    return {name}


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user wrote it
    settings: ModelSettings  # of the full model, which for an adapter is its base
    base: Place
    adapter: Path | None
    commit: str | None  # of what `name` stands for

    def having(self, file: str) -> Place:
        """The adapter if it comes with this file, such as a tokenizer's, and otherwise the full model."""
        return Place(str(self.adapter)) if self.adapter and (self.adapter / file).is_file() else self.base

    def options(self, place: Place, *, weights: bool = True) -> dict[str, Any]:
        """The arguments for `from_pretrained`, after the path. The files that it will read are fetched here."""
        options: dict[str, Any] = {"trust_remote_code": self.settings.trust_remote_code}
        if repository := place.repository:
            place.folder(weights=weights)
            # A model's own code may be in any repository, so transformers is left to fetch that.
            options |= {"revision": repository.commit, "local_files_only": not self.settings.trust_remote_code}
            if weights:  # it looks for an adapter's config under options of their own
                options["adapter_kwargs"] = {"local_files_only": True}
        return options

    def record(self) -> dict[str, Any]:
        """The content of `BASE_FILE`. Paths are absolute, so that the adapter loads from any working folder."""
        record = self.settings.model_dump(mode="json", include=BASE_KEYS)
        record |= {"name": self.base.path, "revision": self.base.commit}
        for key in ("name", "config"):
            if record[key] and Path(record[key]).exists():
                record[key] = str(Path(record[key]).resolve())
        return record


def resolve(model: Model) -> ModelSource:
    settings = ModelSettings(name=model) if isinstance(model, str) else model
    place = locate(settings.name, settings.revision)
    if place.adapter is None:
        return ModelSource(settings.name, settings, place, None, place.commit)
    given = settings.model_dump(exclude={"name", "revision"}, exclude_defaults=True)
    recorded = fetch("base", settings.name, lambda: _recorded_base(place))
    naming = f"model=BASE adapter.load.mine={settings.name}"
    if not recorded["name"]:
        raise SapwoodError(f"The adapter {settings.name} does not say what its base is. Name it: {naming}.")
    of_base = fetch("base", settings.name, lambda: ModelSettings(**_laid_over(recorded, given)))
    try:
        base = locate(of_base.name, of_base.revision)
    except SapwoodError as error:
        raise SapwoodError(
            f"The base of the adapter {settings.name} cannot be found. {error} Or name it yourself: {naming}."
        ) from error
    if base.adapter:
        raise SapwoodError(f"The base of the adapter {settings.name} is an adapter too. Export that one first.")
    return ModelSource(settings.name, of_base, base, place.adapter, place.commit)


def _laid_over(recorded: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    overrides = deep_merge(recorded.get("config_overrides", {}), given.get("config_overrides", {}))
    return recorded | given | {"config_overrides": overrides}


def _recorded_base(place: Place) -> dict[str, Any]:
    assert place.adapter is not None
    if (place.adapter / BASE_FILE).is_file():
        recorded = json.loads((place.adapter / BASE_FILE).read_bytes())
        return {key: recorded[key] for key in BASE_KEYS}  # a file cannot ask for its own code to be trusted
    config = json.loads((place.adapter / ADAPTER_CONFIG).read_bytes())
    return {"name": config.get("base_model_name_or_path"), "revision": config.get("revision")}


def locate(name: str, revision: str | None = None) -> Place:
    path = Path(name).expanduser()
    if not (path.exists() or name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1):
        return _on_hub(name, revision)
    if revision is not None:
        raise SapwoodError(f"model.revision is for a model on the Hub, and {name} is a folder. Remove it.")
    for folder in (path, path / "model"):
        check_model(folder)
        if (folder / ADAPTER_CONFIG).is_file():
            return Place(str(folder), adapter=folder)
        if (folder / "config.json").is_file():
            return Place(str(folder))
    if (path / "config.yaml").is_file():
        raise SapwoodError(f"The run {name} has no model yet. Let it finish, or name another model.")
    if (path / SWEEP_FILE).is_file():
        raise SapwoodError(f"{name} is a sweep. Name one of the runs in it, which its report.html ranks.")
    if path.exists():
        raise SapwoodError(f"{name} is not a model's folder: it has no config.json. Name a model or a run.")
    raise SapwoodError(f"The model folder {name} does not exist. Check the path.")


def _on_hub(name: str, revision: str | None) -> Place:
    repository = find(name, revision)
    if ADAPTER_CONFIG in repository.files:
        repository.download(filter(_is_small, repository.files))
        weights = repository.files & {"adapter_model.safetensors"} or repository.files & {"adapter_model.bin"}
        repository.download(weights)
        return Place(name, revision, repository.commit, adapter=repository.folder)
    if "config.json" not in repository.files:
        where = "It has" if repository.is_listed else "Its cached copy has"
        raise SapwoodError(f"{name} is not a model that transformers loads. {where} no config.json. Name another.")
    return Place(name, revision, repository.commit)


def keep_source(model: "PreTrainedModel", source: Model) -> None:
    """The model's own `name_or_path` has no revision, no adapter and no added tokens."""
    vars(model)["sapwood_source"] = source


def source_of(model: "PreTrainedModel") -> Model:
    return vars(model).get("sapwood_source", model.name_or_path)
