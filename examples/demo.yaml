# A short DPO run. The pairs are model-written: a direct answer is preferred to an evasive or padded one.
method: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:pairs
  eval: sample:pairs-held-out
train:
  learning_rate: 1.0e-5
  eval_every: 4
  checkpoint_every: null
