#!/bin/sh
# Teaches SmolVLM to think in latents about a marked digit, and compares it with plain supervised training.
# Run it from the repository's root. Started again, it goes on where it stopped.
set -eux
runs=runs/latent marks=runs/latent/marks base=HuggingFaceTB/SmolVLM-256M-Instruct

measure() {
    sapwood eval model="$1" data=$marks/held-out.jsonl data.image_tokens=64 rollout.max_new_tokens=40 \
        reward='[examples/latent_reward.py:correct, number]'
}

python examples/make_marks.py --to $runs/marks --train 80 --held-out 48 --prompts 16

# Plain supervised training, for as many epochs as stages 1 and 3 take together.
measure $base
sapwood train method=sft model=$base adapter=lora data=$marks/chats.jsonl data.image_tokens=64 log.samples=0 \
    train.batch_size=4 train.learning_rate=1e-3 train.weight_decay=0.01 train.epochs=3 output=$runs/plain
measure $runs/plain

sapwood train examples/latent.yaml output=$runs/stage-1
sapwood train examples/latent.yaml method.stage=2 model=$runs/stage-1 \
    data.eval=$marks/latent-held-out.jsonl output=$runs/stage-2
sapwood train examples/latent.yaml method.stage=3 model=$runs/stage-1 method.teacher=$runs/stage-2 train.epochs=2 \
    data.eval=$marks/latent-held-out.jsonl output=$runs/stage-3
measure $runs/stage-3

sapwood train examples/latent-vlpo.yaml output=$runs/vlpo
measure $runs/vlpo
