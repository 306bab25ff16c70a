# DPO with a loss of your own.
method: {name: dpo, loss: examples/losses.py:dpo_with_sft}
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:pairs
  eval: sample:pairs-held-out
train:
  learning_rate: 1.0e-5
