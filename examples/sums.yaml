# Teaches a model to answer "What is a + b?" within 16 tokens. Changing `method` changes the algorithm.
# Make the data first: python examples/make_sums.py runs/sums
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: runs/sums/train.jsonl
  eval: runs/sums/held-out.jsonl
reward: examples/rewards.py:exact
rollout:
  max_new_tokens: 16
train:
  batch_size: 4
  steps: 40
