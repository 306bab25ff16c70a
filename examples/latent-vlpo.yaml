# The last step of latent.sh: VLPO with the paper's reward.
# Stage 3 has solved the task, so this samples hot enough to err, and keeps every group that is partly right.
method:
  name: vlpo
  max_accuracy: 0.9
model: runs/latent/stage-3
data:
  train: runs/latent/marks/prompts.jsonl
  image_tokens: 64
reward:
  - {name: "examples/latent_reward.py:correct", weight: 0.9}
  - {name: regex, weight: 0.1, options: {pattern: '\\boxed\{.+\}'}}
rollout:
  temperature: 1.5
  max_new_tokens: 40
train:
  batch_size: 4
  steps: 4
