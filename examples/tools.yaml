# The model may call a calculator before it answers. This one was trained to call tools.
method: grpo
model: ibm-granite/granite-4.0-350m
adapter: lora
data:
  train: sample:sums
  eval: sample:sums-held-out
reward: number
rollout:
  tools: [examples/calculator.py:calculate]
  max_turns: 3
  max_new_tokens: 48
train:
  batch_size: 2
  steps: 10
