import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sapwood import SapwoodError
from sapwood.cli import app
from sapwood.config.load import from_arguments
from sapwood.config.methods import METHODS


def helped(*arguments):
    return CliRunner().invoke(app, ["train", *arguments, "--help"], catch_exceptions=False).output


def test_the_help_names_every_method_and_leads_to_its_settings():
    text = helped()
    assert set(METHODS) <= set(re.findall(r"\w+", text)) and "sapwood train method=dpo --help" in text
    dpo = helped("method=dpo", "data=a.jsonl")
    assert "method.beta=0.1\n" in dpo and "train.learning_rate=1e-6\n" in dpo and "batch_size=8" in dpo
    assert "group_size" not in dpo and "group_size=8" in helped("grpo") and helped("dpo") == dpo


@pytest.mark.parametrize("name", METHODS)
def test_a_methods_keys_are_all_listed_and_typing_a_default_changes_nothing(name):
    listed = dict(re.findall(r"^  method\.(\w+)=(.*)$", helped(f"method={name}"), re.MULTILINE))
    assert listed.keys() == METHODS[name].model_fields.keys() - {"name"}
    required = {"latent_sft": {"stage": 1}, "distill": {"teacher": "org/teacher"}}.get(name, {})
    assert {key for key, default in listed.items() if default == "REQUIRED"} == required.keys()

    def method(values):
        return from_arguments([f"method={name}", "model=m", "data=d", *(f"method.{k}={v}" for k, v in values.items())])

    assert method(listed | required).method.model_dump() == method(required).method.model_dump()


def test_a_section_or_a_key_is_described():
    assert "adapter.r=null\n      The rank." in helped("adapter")
    assert helped("train.seed").startswith("  train.seed=42\n") and "beta=2.0" in helped("method=simpo", "method.beta")
    for arguments, words in {"method=dop": "Did you mean 'dpo'", "learning_rate": "'train.learning_rate'"}.items():
        with pytest.raises(SapwoodError, match=words):
            helped(arguments)


def test_it_needs_no_torch():
    code = "import sys; sys.modules.update(torch=None, transformers=None); from sapwood.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "train", "grpo", "--help"], capture_output=True, check=True)
    assert b"method.clip_low=0.2" in done.stdout
