"""Each eval row's figures, kept for every eval pass of a run. The verdict pairs them up."""

import gzip
import json
import shutil
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sapwood.evaluation.figures import Figures
from sapwood.runtime.files import atomic, writing


@dataclass(frozen=True)
class Eval:
    line: Mapping[str, Any]  # as in metrics.jsonl, which can be repaired from it
    key: str  # over the eval rows, so that two runs are known to share them
    rows: Sequence[Figures]
    groups: Sequence[int] = ()  # each row's
    confusion: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # rows, by true and then predicted class
    asked: str = ""  # a key over the rows that were answered, as they were read. It holds under any tokenizer.
    code: str = ""  # a key over the user's files that gave the rewards


@dataclass(frozen=True)
class Evals:
    """A file for each pass, in JSON. gzip gives it a checksum."""

    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.json.gz"

    def steps(self) -> list[int]:
        return sorted(int(path.name[5:13]) for path in self.folder.glob("step-" + "[0-9]" * 8 + ".json.gz"))

    def read(self, step: int) -> Eval | None:
        """None if it is missing or damaged."""
        try:
            return Eval(**json.loads(gzip.decompress(self.path(step).read_bytes())))
        except (OSError, EOFError, zlib.error, ValueError, TypeError):
            return None

    def write(self, measured: Eval) -> None:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        with atomic(self.path(measured.line["step"])) as draft:
            draft.write_bytes(gzip.compress(json.dumps(vars(measured)).encode(), compresslevel=1, mtime=0))

    def rewind(self, step: int, parent: "Evals | None" = None) -> None:
        """Forgets the passes that a run which starts after `step` will repeat. A fork takes over its `parent`'s."""
        with writing(self.folder):
            for each in self.steps():
                if each > step or not step:
                    self.path(each).unlink()
            for each in parent.steps() if parent else ():
                if parent and each <= step:
                    self.folder.mkdir(exist_ok=True)
                    shutil.copyfile(parent.path(each), self.path(each))
