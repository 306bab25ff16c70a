"""What every run would otherwise import for itself, on first use."""

import torch._dynamo  # noqa: F401
from transformers import LlamaForCausalLM  # noqa: F401
