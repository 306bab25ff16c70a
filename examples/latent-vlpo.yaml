# The last step of latent.sh: VLPO with the paper's reward and sampling.
method: vlpo
model: runs/latent/stage-3
data:
  train: runs/latent/marks/prompts.jsonl
  image_tokens: 64
reward:
  - {name: "examples/latent_reward.py:correct", weight: 0.9}
  - {name: regex, weight: 0.1, options: {pattern: '\\boxed\{.+\}'}}
rollout:
  temperature: 0.5
  top_p: 0.99
  max_new_tokens: 40
train:
  batch_size: 8
  steps: 4
