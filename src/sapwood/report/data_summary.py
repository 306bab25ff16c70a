"""What `sapwood inspect` shows, in brief and as plain values, for the report."""

from typing import Any

import numpy as np

from sapwood.data.prepare import Prepared
from sapwood.data.store import DROPPED
from sapwood.data.table import RowResult
from sapwood.data.wording import count
from sapwood.report import inspection
from sapwood.trees.tree import common_prefix


def summary(prepared: Prepared) -> dict[str, Any]:
    table = prepared.train.table
    lengths = table.index["depth"][table.index["status"] != DROPPED]
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // 10 + 1
    counts = np.bincount((lengths - shortest) // width).tolist()
    return {
        "totals": prepared.totals(),
        "lengths": [
            (shortest + i * width, min(shortest + (i + 1) * width - 1, longest), n) for i, n in enumerate(counts)
        ],
        "rows": [_row(result, prepared) for result in list(inspection._samples(table))[:6]],
    }


def _row(result: RowResult, prepared: Prepared) -> dict[str, Any]:
    assert result.example is not None
    branches, shown = result.example.tree.branches, []
    for index, branch in enumerate(branches[:4]):
        shared = min(common_prefix(branches[0].ids, branch.ids), branch.prompt_length) if index else 0
        text = inspection._branch_text(branch, shared, prepared.renderer.tokenizer, ("", ""))
        shown.append(
            {
                "name": inspection._branch_name(prepared.kind, result.example, index),
                "facts": f"{count(len(branch), 'token')}, {branch.trained_count:,} trained",
                "stretches": [(text.plain[s.start : s.end], s.style != "dim") for s in text.spans],
            }
        )
    return {"origin": result.origin, "branches": shown}
