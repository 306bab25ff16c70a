# Preference tuning with no reference model.
method: {name: simpo, beta: 2, gamma_beta_ratio: 0.5}
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:pairs
  eval: sample:pairs-held-out
train:
  learning_rate: 1.0e-5
