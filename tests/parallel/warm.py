"""What every run would otherwise import for itself, on first use."""

import peft.tuners.lora.bnb  # noqa: F401
import torch._dynamo
import torch._inductor.compile_fx  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import sapwood.report.audience
import sapwood.report.page
import sapwood.training.run  # noqa: F401
