method:
  name: ppo
  balancing_weight: 0.0
  updates: 1
  entropy_bonus: 0.0
  mask_truncated: false
  average: tokens
  kl_coefficient: 0.1
  kl_in: loss
  kl_kind: null
  kl_target: 1.0
  kl_horizon: 10
  kl_every: 10
  clip_low: 0.2
  clip_high: 0.2
  ratio: token
  gamma: 1.0
  lam: 0.95
  critic: null
  critic_learning_rate: null
  value_clip: 0.2
model:
  name: base
  revision: null
  precision: fp32
  device: cpu
  dropout: false
  quantization: null
  attention: null
  config: null
  config_overrides: {}
  tokenizer: null
  special_tokens: []
  trust_remote_code: false
adapter: null
data:
  config: null
  split: null
  revision: null
  encoding: null
  text_unit: null
  transform: null
  filter: null
  columns: null
  prompt_template: null
  style: null
  train:
  - path: pairs.jsonl
  eval:
  - path: held-out.jsonl
  eval_fraction: null
  limit: null
  shuffle: true
  max_length: 1024
  truncation: truncate
  template: null
  template_options: {}
  allow_control_tokens: false
  skip_malformed: false
  workers: 1
  cache: true
  save_mix: null
train:
  batch_size: 4
  epochs: 1.0
  steps: 4
  seed: 42
  learning_rate: 0.01
  schedule: linear
  schedule_options: {}
  warmup_ratio: 0.0
  warmup_steps: 0
  optimizer: adamw
  weight_decay: 0.0
  adam_betas:
  - 0.9
  - 0.999
  adam_epsilon: 0.0001
  max_grad_norm: 1.0
  micro_batch_tokens: 1024
  head_chunk_tokens: null
  packing: true
  activation_checkpointing: false
  cache_only: false
  eval_every: 2
  checkpoint_every: 500
  keep_checkpoints: 2
rollout:
  group_size: 2
  max_new_tokens: 4
  temperature: 1.0
  top_k: null
  top_p: 1.0
  stop: []
  cache_tokens: 32768
  log_groups: 1
reward:
  name: rewards.py:varied
  weight: 1.0
  options: {}
  timeout: 600.0
eval:
  metrics: []
  column: null
  baseline: null
output: ppo
format_version: 1
versions:
  sapwood: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.27.1
