"""The settings of the training loop."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from sapwood.config.model import Location
from sapwood.config.section import Section

RUINOUS_RATE = 1.0  # larger than nearly any weight

Fraction = Annotated[float, Field(ge=0, lt=1)]
Interval = PositiveInt | Annotated[str, Field(pattern="^epoch$")] | None
ScheduleName = Literal[
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
    "reduce_lr_on_plateau",
    "greedy",
]


class TrainSettings(Section):
    SPEED_KEYS: ClassVar[frozenset[str]] = frozenset(
        {"micro_batch_tokens", "head_chunk_tokens", "packing", "activation_checkpointing", "cache_only"}
        | {"eval_every", "checkpoint_every", "keep_checkpoints", "keep_best", "best_is"}
        | {"compile", "activation_memory_budget", "tf32", "deterministic", "profile_step"}
    )

    batch_size: PositiveInt = 8
    """Examples (chats, pairs or prompts) in an optimiser step."""
    epochs: PositiveFloat = 1
    """Passes over the data. A fraction is rounded up to a whole step."""
    steps: PositiveInt | None = None
    """The number of steps, which overrides `epochs`."""
    seed: NonNegativeInt = 42
    """Seeds the mix, the eval split, the order of rows, dropout and sampling."""

    learning_rate: NonNegativeFloat | None = None
    """The peak rate. The default depends on the method and the adapter."""
    schedule: ScheduleName = "linear"
    """One of transformers' schedules. `reduce_lr_on_plateau` and `greedy` follow the eval figures."""
    schedule_options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """That schedule's own arguments, such as `min_lr_rate` for `cosine_with_min_lr`."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the steps over which the rate rises from zero."""
    warmup_steps: NonNegativeInt = 0
    """The warm-up as a number of steps, in place of `warmup_ratio`."""
    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit"] = "adamw"
    """The 8-bit forms keep the embeddings' state in 32 bits. The paged forms need CUDA."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay, applied to matrices but not to biases or norms."""
    adam_betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    adam_epsilon: PositiveFloat = 1e-8
    """AdamW's guard against division by zero."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are scaled down to this norm; null turns clipping off."""

    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one forward pass: by default 1,024 on a CPU, and on a GPU as many as its memory allows, up to 16,384.

    It trades memory for speed, and the accumulation follows from it. Out of memory, a run halves it and goes on.
    """
    head_chunk_tokens: PositiveInt | None = None
    """Positions whose logits exist at once. By default they fill 128 MiB on a CPU and 512 MiB on a GPU."""
    packing: bool = True
    """False takes the plain path: each branch is a padded row, under the model's own attention."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, for much less memory."""
    compile: bool = False
    """Train through torch.compile, with FlexAttention where it helps. It starts slowly, and needs a C++ compiler."""
    activation_memory_budget: Annotated[float, Field(ge=0, le=1)] = 1.0
    """With `compile`, the share of a layer's activations to keep. The cheapest of the rest are computed again."""
    tf32: bool = False
    """On CUDA, multiply float32 matrices with 10 bits of mantissa in place of 23, on tensor cores."""
    deterministic: bool = False
    """Use only kernels that give the same bits on every run. On a CPU the usual ones do; on a GPU it costs speed."""
    profile_step: PositiveInt | None = None
    """A step whose profile is written to `trace.json.gz` in the run's folder."""
    cache_only: bool = False
    """Build the caches of rendered rows and reference scores, and exit without training."""

    eval_every: Interval = 500
    """Steps between eval metrics, or `epoch`. They are also taken before the first step and after the last."""
    checkpoint_every: Interval = 500
    """Steps between checkpoints, or `epoch`. The last step also writes one; with null, only a stopped run does."""
    keep_checkpoints: PositiveInt | None = 2
    """How many of the newest checkpoints to keep; null keeps them all."""
    keep_best: Annotated[str, Field(min_length=1)] | None = None
    """An eval metric, such as `eval_loss`. Its best step's checkpoint is kept too, and its model goes in `best/`."""
    best_is: Literal["lowest", "highest"] | None = None
    """Which end of `keep_best` is good: by default the lowest for a loss, and the highest for anything else."""
    from_: Location | None = Field(None, alias="from")
    """A checkpoint, or a run for its newest. This run takes over its weights, its optimiser's state and its step."""

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, values: Any) -> Any:
        """Python cannot call an argument `from`."""
        if isinstance(values, dict) and "from_" in values:
            values = dict(values)
            values["from"] = values.pop("from_")
        return values

    @field_validator("eval_every", "checkpoint_every", mode="wrap")
    @classmethod
    def _steps_or_epoch(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"it needs a number of steps above 0, epoch or null, not {value!r}") from None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if not self.compile:
            self.refuse_changed("activation_memory_budget", because="train.compile is off")
        if self.warmup_ratio and self.warmup_steps:
            raise ValueError("warmup_ratio and warmup_steps are both set. Keep one of them")
        if not self.keep_best:
            self.refuse_changed("best_is", because="keep_best is not set")
        return self
