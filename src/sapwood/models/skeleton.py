"""A model with shapes and no weights, and the sizes of a model's weights, whether it is that or a loaded one."""

import warnings
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from sapwood.config.adapter import AdapterSettings
from sapwood.config.model import ModelSettings
from sapwood.errors import SapwoodError, first_line
from sapwood.hub.parts import load_config
from sapwood.hub.source import resolve
from sapwood.models.activation_checkpointing import layers_of
from sapwood.models.adapters.plan import ACTIVE, saved_adapters
from sapwood.models.classes import auto_class, check_class
from sapwood.models.towers import decoder_of, towers_of

# For each weight, with its share of its block's scale.
BITS = {"nf4": 4.5, "fp4": 4.5, "torchao_int4": 4.25, "int8": 8, "torchao_int8": 8, "torchao_fp8": 8}
BITS |= {"awq": 4.25, "gptq": 4.25, "mxfp4": 4.25, "fp8": 8, "bitsandbytes": 8}  # as files may hold them


@dataclass(frozen=True)
class Weights:
    """The sizes of a whole model, however it is sharded. All but `stored` count numbers."""

    count: int
    stored: float  # bytes
    trained: int = 0
    rounded: int = 0  # those trained that are not float32, and so have master weights
    is_full: bool = False  # whether its own weights are trained, and not an adapter's
    largest: int = 0  # of the trained tensors
    layers: tuple[int, ...] = ()
    width: int = 0
    tables: int = 0  # those trained that are in the embeddings or the head

    @classmethod
    def of(cls, model: PreTrainedModel, quantization: str | None = None) -> "Weights":
        """With `quantization`, a skeleton's frozen linear layers count as they would be stored."""
        weights, layers = list(model.parameters()), layers_of(decoder_of(model))
        trained = [weight for weight in weights if weight.requires_grad]
        stored: float = sum(weight.nbytes for weight in weights)
        for module in nn.ModuleList(layers).modules() if quantization in BITS else ():
            if isinstance(module, nn.Linear) and not module.weight.requires_grad:
                stored += module.weight.numel() * BITS[str(quantization)] / 8 - module.weight.nbytes
        embedding = model.get_input_embeddings()  # whose `weight` an adapter's wrapper would compute
        tables = nn.ModuleList(filter(None, (embedding, model.get_output_embeddings())))
        return cls(
            sum(weight.numel() for weight in weights),
            stored,
            sum(weight.numel() for weight in trained),
            sum(weight.numel() for weight in trained if weight.dtype != torch.float32),
            bool(trained) and not hasattr(model, "peft_config"),
            max((weight.numel() for weight in trained), default=0),
            tuple(sum(weight.numel() for weight in layer.parameters()) for layer in layers),
            max(embedding.parameters(), key=torch.numel).shape[-1],
            sum(weight.numel() for weight in tables.parameters() if weight.requires_grad),
        )

    @classmethod
    def frozen(cls, settings: ModelSettings, dtype: torch.dtype) -> "Weights":
        """Of a model that only runs forward, in `dtype` unless its settings name another. It reads only its config."""
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}.get(settings.precision, dtype)
        return cls.of(skeleton(settings, dtype).requires_grad_(False), quantization_of(settings))


def quantization_of(settings: ModelSettings, config: PreTrainedConfig | None = None) -> str | None:
    """The type that the weights are quantised to as they load, or that their files hold."""
    if quantization := resolve(settings).settings.quantization:
        return quantization.type
    stored = dict(getattr(config or load_config(settings), "quantization_config", None) or {})
    if stored.get("load_in_4bit"):
        return str(stored.get("bnb_4bit_quant_type", "fp4"))
    return str(stored.get("quant_method", "unknown")) if stored else None


def skeleton(settings: ModelSettings, dtype: torch.dtype) -> PreTrainedModel:
    """The language model on torch's meta device. One that scores, such as a reward model, is about as large."""
    config = load_config(settings)
    auto = auto_class(config, classifier=False)
    check_class(auto, config, settings.name, has_own_code=settings.trust_remote_code)
    try:
        with torch.device("meta"):
            model = auto.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
    except ValueError as error:
        raise SapwoodError(f"Cannot tell the size of {settings.name} from its config: {first_line(error)}.") from error
    towers_of(model).requires_grad_(settings.train_vision)
    return model.eval()


def add_adapter(model: PreTrainedModel, settings: ModelSettings, adapter: AdapterSettings | None, steps: int) -> None:
    """Gives a skeleton the adapter that a run would train, if there is one."""
    saved = saved_adapters(resolve(settings), adapter)
    if not (saved or adapter):
        return
    from peft import get_peft_model  # which is slow to import

    from sapwood.models.adapters.config import new_config, saved_config
    from sapwood.models.adapters.precision import multiply_in_compute_type
    from sapwood.models.adapters.targets import choose_targets

    if saved:
        config = saved_config(saved.get(ACTIVE) or next(iter(saved.values())), steps)
        config.inference_mode = False
    else:
        assert adapter is not None
        choose_targets(config := new_config(adapter, steps), model, spare_towers=not settings.train_vision)
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # the other starts read the base's values
    with warnings.catch_warnings(action="ignore"):
        get_peft_model(model, config, low_cpu_mem_usage=True)
    multiply_in_compute_type(model)
