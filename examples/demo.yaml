# A short DPO run. The pairs are model-written: a direct answer is preferred to an evasive or padded one.
method: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/pairs.jsonl
  eval: examples/pairs-held-out.jsonl
train:
  learning_rate: 1.0e-5
  checkpoint_every: null
