"""An OpenAI-compatible API over a sampler: for `sapwood serve`, and for the agent of each episode."""
