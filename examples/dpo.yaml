# DPO on model-written pairs, against the model as it starts.
method: {name: dpo, beta: 0.1}
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:pairs
  eval: sample:pairs-held-out
train:
  learning_rate: 1.0e-5
