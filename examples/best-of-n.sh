#!/bin/sh
# One round of best-of-8 and SFT on sums, and then the held-out accuracy beside the starting model's.
# Run it from a clone: examples/best-of-n.sh [MODEL] [FOLDER] [KEY=VALUE for generate]...
set -e
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
folder=${2:-runs/best-of-8}
shift $(($# < 2 ? $# : 2))
task="reward=examples/rewards.py:exact rollout.max_new_tokens=16"

sapwood generate model="$model" data=sample:sums n=8 $task output="$folder.jsonl" "$@"
sapwood train method=sft model="$model" data="$folder.jsonl" output="$folder"

sapwood eval model="$folder" eval.baseline="$model" data=sample:sums-held-out $task
