# What the three stages of latent.sh share. By itself, this is stage 1.
# Make the data first: python examples/make_marks.py --to runs/latent/marks
method:
  name: latent_sft
  stage: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
adapter: lora
data:
  train: runs/latent/marks/latent.jsonl
  image_tokens: 64 # one tile
train:
  batch_size: 4
  learning_rate: 1e-3
  weight_decay: 0.01
log:
  samples: 0
