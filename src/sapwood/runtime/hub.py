"""Finds a model by name, and loads the parts of it that are not weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from sapwood.errors import SapwoodError, first_line


def locate(name: str) -> str:
    """What to hand to `from_pretrained` for a Hub id, a model's folder or a run's folder."""
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return str(path)
    if (path / "model" / "config.json").is_file():
        return str(path / "model")
    if (path / "config.yaml").is_file():
        raise SapwoodError(f"The run {name} has no model yet. Let it finish, or name another model.")
    if path.exists():
        raise SapwoodError(f"{name} is not a model's folder: it has no config.json. Name a model or a run.")
    if name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1:
        raise SapwoodError(f"The model folder {name} does not exist. Check the path.")
    return name


@contextmanager
def loading(part: str, name: str) -> Iterator[None]:
    """Turns whatever goes wrong while loading `part` of a model into one message."""
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, RuntimeError, SafetensorError) as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, GatedRepoError):
                raise SapwoodError(
                    f"The model {name} is gated. Accept its terms on the Hub and run `hf auth login`."
                ) from error
            if isinstance(cause, RepositoryNotFoundError | HFValidationError):
                raise SapwoodError(
                    f"The model {name} is neither a folder nor a model on the Hub. "
                    "Check its spelling, or run `hf auth login` if it is private."
                ) from error
            cause = cause.__cause__ or cause.__context__
        remedy = "Check the folder's files" if Path(name).exists() else "Check the name and the connection"
        raise SapwoodError(f"Cannot load the {part} of the model {name}: {first_line(error)}. {remedy}.") from error


def load_config(name: str) -> PreTrainedConfig:
    with loading("config", name):
        return AutoConfig.from_pretrained(locate(name), trust_remote_code=False)


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    with loading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(locate(name), trust_remote_code=False)
    # Without tokenizer files, transformers builds an empty tokenizer from the config alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise SapwoodError(f"The model {name} has no tokenizer files. Save its tokenizer beside it.")
    return tokenizer


def declared_stop_ids(name: str, config: PreTrainedConfig) -> list[int]:
    """The ids at which the model's own config and generation config end a reply."""
    declared = [getattr(config.get_text_config(), "eos_token_id", None)]
    try:
        declared.insert(0, GenerationConfig.from_pretrained(locate(name)).eos_token_id)
    except OSError:
        declared.insert(0, getattr(config, "eos_token_id", None))  # a generation config is optional
    ids = [i for entry in declared for i in (entry if isinstance(entry, list) else [entry]) if i is not None]
    return list(dict.fromkeys(ids))
