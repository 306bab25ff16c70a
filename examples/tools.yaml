# This model knows how to call a calculator. It is rewarded for being right, and then for being brief.
# A right answer scores just under 1, so give `sapwood eval` eval.success=0.5.
method: grpo
model: ibm-granite/granite-4.0-350m
adapter: lora
data:
  train: sample:sums
  eval: sample:sums-held-out
reward: [number, examples/calculator.py:brevity]
rollout:
  tools: [examples/calculator.py:calculate]
  max_turns: 3
  max_new_tokens: 48
train:
  batch_size: 2
  steps: 10
