method:
  name: dpo
  balancing_weight: 0.0
  beta: 0.1
  reference: null
  reference_free: false
  label_smoothing: 0.0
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
eval:
  metrics: []
  column: null
  baseline: null
output: dpo
format_version: 1
versions:
  sapwood: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.27.1
