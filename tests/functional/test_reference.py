"""Values that other implementations computed.

reference-values.jsonl was computed in float64 with the functions of open-instruct, Trinity-RFT 0.1.0 and
rlox 1.2.0. The figures in `FROM_TRL` come from TRL 1.20's trainers, run on one example at a time.
"""

import json
from pathlib import Path

import pytest
import torch

from sapwood import functional

LINES = [json.loads(line) for line in Path(__file__).with_name("reference-values.jsonl").read_text().splitlines()]
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5}


def tensor(value, dtype):
    if not isinstance(value, list):
        return value
    return torch.tensor(value, dtype=dtype if torch.tensor(value).is_floating_point() else None)


def assert_matches(result, expected, dtype, tolerance):
    torch.testing.assert_close(result, torch.tensor(expected, dtype=dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("line", LINES, ids=lambda line: line["function"])
def test_reference_values(line, dtype):
    args = [tensor(arg, dtype) for arg in line["args"]]
    if "gradient" in line:
        args[0].requires_grad_()
    result = getattr(functional, line["function"])(*args, **line["kwargs"])
    if isinstance(result, float):
        assert result == pytest.approx(line["expected"], rel=1e-12)
        return
    match line.get("reduce"):
        case "masked_mean":
            result = result[torch.tensor(line["mask"])].mean()
        case "sum_over_tokens":
            result = result.sum() / torch.tensor(line["mask"]).sum()
        case "row_sum":
            result = result.sum(-1)
    if isinstance(result, tuple):
        result = torch.stack(result)
    assert_matches(result, line["expected"], dtype, TOLERANCE[dtype])
    if "gradient" in line:
        assert_matches(torch.autograd.grad(result, args[0])[0], line["gradient"], dtype, TOLERANCE[dtype])


CHOSEN, REJECTED = [-0.42, -1.51, -0.03, -2.7], [-3.59, -0.83, -1.6, -2.65]
REFERENCE = [[-0.9, -1.2, -0.5, -2.0], [-2.5, -1.4, -1.1, -3.1]]
LABELLED = [[-19.8, -8.1, -1.8, -18.6], [-30.9, -6.8, -26.7, -11.8], [True, True, False, False]]
KTO = {"beta": 0.1, "desirable_weight": 1.5, "undesirable_weight": 0.7}
FROM_TRL = [
    (
        "ipo_loss",
        [CHOSEN, REJECTED, *REFERENCE],
        {"beta": 0.3},
        [0.009344444, 6.485511111, 0.485344444, 7.933611111],
    ),
    ("orpo_loss", [CHOSEN, REJECTED], {"beta": 0.1}, [0.421470546, 1.641557271, 0.030767457, 2.772035804]),
    ("kto_loss", [*LABELLED, 2.5], KTO, [0.446009018, 0.890809654, 0.632649121, 0.198047300]),
    ("kto_loss", [*LABELLED, -1.0], KTO, [0.371806333, 0.798681460, 0.646406462, 0.235382912]),
    ("bradley_terry_loss", [CHOSEN, REJECTED], {}, [0.041145396, 1.089866735, 0.189003501, 0.718459648]),
]


@pytest.mark.parametrize(("name", "args", "options", "expected"), FROM_TRL)
def test_values_from_trl(name, args, options, expected):
    result = getattr(functional, name)(*(tensor(arg, torch.float64) for arg in args), **options)
    assert_matches(result, expected, torch.float64, 1e-7)  # TRL takes ORPO's odds in float32
