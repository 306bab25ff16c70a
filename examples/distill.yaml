# The student answers each sum, and the teacher grades every token of that answer. The reward is only logged.
method:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sample:sums
  eval: sample:sums-held-out
reward: number
rollout:
  max_new_tokens: 24
