# NOT RUN: the settings are checked, but no GPU has trained them.
# torchrun --nproc-per-node 8 -m sapwood train examples/recipes/gsm8k-grpo-8b.yaml
# It needs the datasets extra, and access to the model.
method: {name: grpo, kl_coefficient: 0.001}
model: meta-llama/Llama-3.1-8B-Instruct
data:
  train: {path: openai/gsm8k, split: train}
  eval: {path: openai/gsm8k, split: test}
  config: main
reward: number
rollout:
  group_size: 8
  max_new_tokens: 512
  cache_tokens: 131072
train:
  batch_size: 128
  epochs: 2
  learning_rate: 1.0e-6
  schedule: constant
  micro_batch_tokens: 8192
  activation_checkpointing: true
  eval_every: 20
  checkpoint_every: 20
parallel:
  shard: 8
output: runs/gsm8k-grpo-8b
