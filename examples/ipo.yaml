# Holds the margin near a target, where DPO would widen it without end.
method: ipo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:pairs
  eval: sample:pairs-held-out
train:
  learning_rate: 1.0e-5
