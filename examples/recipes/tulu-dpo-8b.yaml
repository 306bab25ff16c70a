# NOT RUN: the settings are checked, but no GPU has trained them. They follow Tulu 3's DPO stage.
# torchrun --nproc-per-node 8 -m sapwood train examples/recipes/tulu-dpo-8b.yaml
# It needs the datasets extra. To go on from tulu-sft-8b.yaml, add model=runs/tulu-sft-8b.
method: {name: dpo_norm, beta: 5}
model: allenai/Llama-3.1-Tulu-3-8B-SFT
data:
  train: allenai/llama-3.1-tulu-3-8b-preference-mixture
  eval_fraction: 0.002
  max_length: 2048
train:
  batch_size: 128
  learning_rate: 5.0e-7
  warmup_ratio: 0.1
  micro_batch_tokens: 8192
  activation_checkpointing: true
parallel:
  shard: 8
output: runs/tulu-dpo-8b
