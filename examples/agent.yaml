# Trains the model behind an agent that is written with the openai package. The agent returns the reward.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:sums
  eval: sample:sums-held-out
rollout:
  agent: examples/agent.py:run
  max_new_tokens: 16
train:
  batch_size: 4
  steps: 40
