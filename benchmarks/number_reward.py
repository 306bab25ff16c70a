"""Measures how often the built-in `number` reward agrees with GSM8K's own right and wrong marks.

    python benchmarks/number_reward.py example_model_solutions.jsonl

The file is grade_school_math/data/example_model_solutions.jsonl in openai/grade-school-math. Each row has a
`ground_truth`, and several model solutions as `{"solution": ..., "is_correct": ...}`.
"""

import argparse
import json
from pathlib import Path

from sapwood.rewards.builtin import BUILT_INS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    lines = parser.parse_args().path.read_text(encoding="utf-8").splitlines()
    reward = BUILT_INS["number"](column="ground_truth")
    agreed = total = 0
    for number, row in enumerate(map(json.loads, lines), start=1):
        for model, attempt in row.items():
            if not isinstance(attempt, dict):
                continue
            [score] = reward(completions=[attempt["solution"]], ground_truth=[row["ground_truth"]])
            total += 1
            if score == attempt["is_correct"]:
                agreed += 1
            else:
                print(
                    f"row {number}, {model}: marked {attempt['is_correct']}, scored {score}; "
                    f"ends {attempt['solution'][-40:]!r} against {row['ground_truth'][-16:]!r}"
                )
    print(f"{agreed} of {total} marks agree ({agreed / total:.2%})")


if __name__ == "__main__":
    main()
