"""Loads a user's own function, and says where in their code an exception arose."""

import importlib
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from sapwood.errors import SapwoodError, first_line, suggest
from sapwood.runtime.hashing import digest

_OWN_CODE = str(Path(__file__).parents[1])
_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def load_function(spec: str | Callable[..., Any], key: str) -> Callable[..., Any]:
    """The callable that `spec` stands for: `file.py:name`, `module:name` or itself. `key` is its setting."""
    if callable(spec):
        return spec
    setting = f"{key}={spec}"
    source, _, name = spec.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise SapwoodError(f"{setting} does not name a function. Write it as file.py:name or module:name.")
    found: Any = _load_file(source, setting) if source.endswith(".py") else _load_module(source, setting)
    for part in name.split("."):
        if not hasattr(found, part):
            names = [known for known, value in vars(found).items() if callable(value) and known[0] != "_"]
            remedy = suggest(part, names) if names else "Define it there."
            raise SapwoodError(f"{setting}: {source} has no '{name}'. {remedy}")
        found = getattr(found, part)
    if not callable(found):
        raise SapwoodError(f"{setting}: '{name}' is of type {type(found).__name__}. Name a function.")
    return found


def code_key(specs: Iterable[object]) -> str:
    """Over the text of the files among `specs` that are `file.py:name`. Empty if there are none."""
    paths = (Path(spec.rpartition(":")[0]).expanduser() for spec in specs if isinstance(spec, str) and ".py:" in spec)
    texts = [path.read_bytes() for path in paths if path.is_file()]
    return digest(*texts) if texts else ""


def describe_failure(error: BaseException) -> str:
    """An exception's type and gist, with the line of the user's code that it came from."""
    kind = type(error).__name__
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{kind}: {error.msg} (at {error.filename}, line {error.lineno})"
    gist = f"{kind}: {first_line(error)}" if str(error).strip() else kind
    place = user_place(traceback.extract_tb(error.__traceback__))
    return f"{gist} (at {place})" if place else gist


def user_place(frames: Sequence[traceback.FrameSummary]) -> str | None:
    """The file and line of the innermost frame that is the user's, or failing that a library's."""
    foreign = [frame for frame in frames if not frame.filename.startswith((_OWN_CODE, "<frozen"))]
    users = [frame for frame in foreign if not frame.filename.startswith(_LIBRARIES)]
    chosen = users or foreign
    return f"{chosen[-1].filename}, line {chosen[-1].lineno}" if chosen else None


def _load_file(source: str, setting: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    try:
        code = path.read_bytes()
    except OSError as error:
        raise SapwoodError(f"{setting}: cannot read {path}: {error.strerror}. Check the path.") from error
    name = f"sapwood_file_{digest(str(path), code)}"
    if name in sys.modules:
        return sys.modules[name]
    module = ModuleType(name)
    module.__file__ = str(path)
    _make_importable(path.parent)
    sys.modules[name] = module  # dataclasses and pickle look a class's module up here
    try:
        # Not through the import system: its bytecode cache misses an edit made within the same second.
        exec(compile(code, str(path), "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, Exception | SystemExit):
            raise _import_failure(source, setting, error) from error
        raise
    return module


def _load_module(source: str, setting: str) -> ModuleType:
    if not all(part.isidentifier() for part in source.split(".")):
        raise SapwoodError(f"{setting}: '{source}' is not a module's name. A file's name must end in .py.")
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise SapwoodError(
                f"{setting}: there is no module '{source}'. Install it, or name a file as file.py:name."
            ) from error
        raise _import_failure(source, setting, error) from error


def _make_importable(folder: Path) -> None:
    # It stays on the path, because a function may import its neighbours only once it is called.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_failure(source: str, setting: str, error: BaseException) -> SapwoodError:
    return SapwoodError(f"{setting}: importing {source} raised {describe_failure(error)}. Fix that line.")
