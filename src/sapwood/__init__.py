"""Post-training for language models, on trees of tokens.

The names here and `sapwood.functional` are public. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sapwood.errors import SapwoodError

if TYPE_CHECKING:
    from sapwood.api import evaluate, export, generate, inspect, plan, score, train
    from sapwood.client.client import TrainingClient
    from sapwood.config.root import Config
    from sapwood.sampling.completions import Completion
    from sapwood.training.events import TrainerCallback
    from sapwood.trees.tree import Tree

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "Config",
    "SapwoodError",
    "TrainerCallback",
    "TrainingClient",
    "Tree",
    "evaluate",
    "export",
    "functional",
    "generate",
    "inspect",
    "plan",
    "score",
    "train",
]

_HOMES = {
    "Completion": "sampling.completions",
    "Config": "config.root",
    "TrainerCallback": "training.events",
    "TrainingClient": "client.client",
    "Tree": "trees.tree",
    **dict.fromkeys(("evaluate", "export", "generate", "inspect", "plan", "score", "train"), "api"),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `sapwood --help` waits for neither pydantic nor torch.
    if name == "functional":
        return import_module("sapwood.functional")
    if name in _HOMES:
        return getattr(import_module(f"sapwood.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'sapwood' has no attribute '{name}'")
