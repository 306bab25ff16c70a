# NOT RUN: the settings are checked, but no GPU has trained them. They follow Tulu 3's SFT stage.
# torchrun --nproc-per-node 8 -m sapwood train examples/recipes/tulu-sft-8b.yaml
# It needs the datasets extra, and access to the model. The loss is a mean over the step's tokens; Tulu 3 sums it.
method: sft
model: meta-llama/Llama-3.1-8B
data:
  train: allenai/tulu-3-sft-mixture
  eval_fraction: 0.001
  max_length: 4096
train:
  batch_size: 128
  epochs: 2
  learning_rate: 5.0e-6
  warmup_ratio: 0.03
  micro_batch_tokens: 8192
  activation_checkpointing: true
parallel:
  shard: 8
output: runs/tulu-sft-8b
