"""Pushes an export, or a run as it ends. One commit replaces the model, and names no folder of this machine."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, RepoUrl

from sapwood.config.push import PushSettings
from sapwood.errors import SapwoodError, first_line
from sapwood.exporting.card import is_local_path, model_card
from sapwood.exporting.gguf_model import FILE as GGUF_FILE
from sapwood.hub.repository import find
from sapwood.hub.source import ADAPTER_CONFIG, BASE_FILE, resolve
from sapwood.runtime.saved_model import CHECKSUMS
from sapwood.training.folder import RunFolder

logger = logging.getLogger(__name__)

# What transformers, peft and Ollama read. Left by an earlier push, any of these could be loaded in place of a new file.
LOADED = (
    *("config.json", "generation_config.json", "model*.safetensors*", "pytorch_model*.bin*"),
    *(ADAPTER_CONFIG, "adapter_model.*", BASE_FILE),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*", "*processor_config.json"),
    "Modelfile",
)
TEMPLATES = "additional_chat_templates"


def open_repository(target: PushSettings) -> None:
    """Before a run starts, so that it does not train for hours and then find that it may not push."""
    with _explained(f"Cannot push to {target.repo}", "or remove push"):
        _open(HfApi(), target)


def push_run(output: Path, target: PushSettings) -> str:
    """A finished run's `model/` as it is, so an adapter stays one, with a model card."""
    run = RunFolder(output)
    origin = resolve(str(run.model))
    library = "peft" if origin.adapter else "transformers"
    card = model_card(target.repo.rpartition("/")[2], origin, run.settings(), run.metrics(), "", library)
    with _explained(f"The run is whole in {output}, but pushing it to {target.repo} failed", "and run it again"):
        return _push(_files(run.model) | {"README.md": card.encode()}, target)


def push_folder(folder: Path, target: PushSettings) -> str:
    failure = f"The export is whole in {folder}, but pushing it to {target.repo} failed"
    with _explained(failure, "and export again with another --to"):
        return _push(_files(folder), target)


@contextmanager
def _explained(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise SapwoodError(
            f"{failure}: {first_line(error)}. Check the connection and `hf auth login`, {remedy}."
        ) from error


def _open(api: HfApi, target: PushSettings) -> tuple[RepoUrl, ModelInfo]:
    url = api.create_repo(target.repo, private=not target.public, exist_ok=True)
    if target.branch:
        api.create_branch(url.repo_id, branch=target.branch, exist_ok=True)
    found = api.model_info(url.repo_id, revision=target.branch)
    if not (found.private or target.public):
        logger.warning("%s exists and is public, so anyone can download this model once it is pushed.", target.repo)
    if found.private and target.public:
        logger.warning("%s exists and is private, which pushing does not change. Change it on the Hub.", target.repo)
    return url, found


def _push(files: Mapping[str, Path | bytes], target: PushSettings) -> str:
    """Returns a sentence that says where the model is, and who can see it."""
    api = HfApi()
    url, found = _open(api, target)
    # A GGUF takes the place of no file that transformers loads.
    earlier = {file.rfilename for file in found.siblings or ()} if GGUF_FILE not in files else set()
    stale = sorted(filter(_is_loaded, earlier - files.keys()))
    if GGUF_FILE in earlier:
        logger.warning("%s keeps the %s of an earlier push. To replace it, push a GGUF too.", target.repo, GGUF_FILE)
    changes: list[CommitOperation] = [CommitOperationDelete(file) for file in stale]
    changes += [CommitOperationAdd(*file) for file in sorted(files.items())]
    api.create_commit(url.repo_id, changes, commit_message="Export from Sapwood", revision=target.branch)
    find.cache_clear()
    where = f"the branch {target.branch} of {url}" if target.branch else url
    return f"Pushed to {where}, which is {'private' if found.private else 'public'}."


def _files(folder: Path) -> dict[str, Path | bytes]:
    """Without a run's checksums, which a config would no longer match once its paths are taken out."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != CHECKSUMS)
    return {path.relative_to(folder).as_posix(): _published(path) for path in paths}


def _is_loaded(file: str) -> bool:
    folder, _, name = file.rpartition("/")
    return folder == TEMPLATES if folder else any(fnmatch(name, pattern) for pattern in LOADED)


def _published(path: Path) -> Path | bytes:
    """The file, or its content with null for each local path."""
    if not (path.name.endswith("config.json") or path.name == BASE_FILE):
        return path
    content = json.loads(path.read_bytes())
    cleaned = _without_paths(content)
    if path.name == BASE_FILE and (is_local_path(content["name"]) or is_local_path(content["config"])):
        cleaned |= {"name": None, "revision": None, "config": None}
        logger.warning(
            "The adapter's base or its config is on this machine only, so the pushed adapter names no base, and "
            "whoever loads it must. To push a model that stands alone, use `sapwood export` with no --adapter-only."
        )
    return path if cleaned == content else json.dumps(cleaned, indent=2).encode()


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if key == "_name_or_path" and is_local_path(value):
        return ""  # transformers would read null as "None"
    return None if key.endswith(("_path", "_file")) and is_local_path(value) else value
