"""Does once, in the process that `launch` forks the others from, what each of them would do before its first step."""

import gc
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from sapwood.data.templates.dialect import find_dialect
from sapwood.data.templates.template import Template
from tests.support.tiny import CHATML, make_tokenizer

for name in (
    "pytest",
    "sapwood.training.run",
    "sapwood.report.callbacks",
    "sapwood.exporting",
    "peft.tuners.lora.bnb",
    "torch._inductor.compile_fx",
    "transformers.models.llama.modeling_llama",
):
    import_module(name)
get_checkpoint_conversion_mapping("llama")  # compiles over a thousand patterns
find_dialect(Template(make_tokenizer(), CHATML))  # compiles each variant of the template
gc.freeze()
