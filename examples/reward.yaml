# Trains a reward model. Its run can then be the reward of an RL run.
method: reward
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:pairs
  eval: sample:pairs-held-out
