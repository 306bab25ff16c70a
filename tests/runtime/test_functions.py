import json
import pickle
import sys
from pathlib import Path

import pytest

from sapwood.errors import SapwoodError
from sapwood.runtime.functions import load_function


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_callable_and_installed_module():
    assert load_function(len, "reward") is len
    assert load_function("json:dumps", "reward") is json.dumps
    assert load_function("json:JSONDecoder.decode", "reward") is json.JSONDecoder.decode


def test_module_in_the_working_folder():
    Path("local_scoring.py").write_text("def one(): return 1")
    assert load_function("local_scoring:one", "reward")() == 1


def test_file_is_loaded_once_per_content():
    Path("f.py").write_text("def f(): return 1")
    first = load_function("f.py:f", "reward")
    assert load_function(f"{Path('f.py').resolve()}:f", "reward") is first
    Path("f.py").write_text("def f(): return 2")
    assert load_function("f.py:f", "reward")() == 2


def test_file_imports_siblings_and_defines_dataclasses():
    Path("code").mkdir()
    Path("code/sibling_constants.py").write_text("SIZE = 3")
    Path("code/json.v2.py").write_text(
        "from __future__ import annotations\n"
        "from dataclasses import dataclass\n"
        "@dataclass\nclass Box:\n    size: int\n"
        "def make():\n    import sibling_constants\n    return Box(sibling_constants.SIZE)\n"
        "if __name__ == '__main__':\n    raise SystemExit\n"
    )
    box = load_function("code/json.v2.py:make", "reward")()
    assert pickle.loads(pickle.dumps(box)).size == 3


@pytest.mark.parametrize(
    ("spec", "code", "message"),
    [
        ("f.py", "", "file.py:name or module:name"),
        ("absent.py:f", "", "cannot read .*absent.py"),
        ("absent.package:f", "", "no module 'absent.package'"),
        ("code/f:f", "", "must end in .py"),
        ("f.py:exakt", "def exact(): pass", "no 'exakt'. Did you mean 'exact'"),
        ("f.py:exact", "", "no 'exact'. Define it"),
        ("f.py:exact", "exact = 3", "type int"),
        ("f.py:f", "\nimport json\njson.loads('')", r"JSONDecodeError.*f\.py, line 3"),
        ("f.py:f", "\ndef f(:", r"SyntaxError.*f\.py, line 2"),
        ("f.py:f", "raise SystemExit(1)", r"SystemExit.*f\.py, line 1"),
        ("f:f", "import absent_library", r"absent_library.*f\.py, line 1"),
    ],
)
def test_mistakes_get_one_message(spec, code, message):
    Path("f.py").write_text(code)
    for _ in range(2):  # a failed import leaves nothing behind for the next one to find
        with pytest.raises(SapwoodError, match=message) as caught:
            load_function(spec, "data.map")
        assert str(caught.value).startswith(f"data.map={spec}")
