# Supervised and preference tuning in one run, with no reference model.
method: orpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:pairs
  eval: sample:pairs-held-out
train:
  learning_rate: 1.0e-5
