"""The settings of supervised training for latent visual reasoning (Monet, arXiv 2511.21395)."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from sapwood.config.data import ImageBudget
from sapwood.config.model import Location
from sapwood.config.section import Section
from sapwood.errors import SapwoodError
from sapwood.trees.visibility import Rules, View

Share = Annotated[float, Field(ge=0, le=1)]

TEACHER_KEYS = (
    "teacher",
    "online_teacher",
    "teacher_image_tokens",
    "alignment_layers",
    "alignment_at",
    "latent_only_weight",
)
STAGE_2_SWITCHES = ("hide_question_images", "slots_see_context", "hide_auxiliary_images", "observations_see")
STAGE_2_KEYS = ("observations_only", "alignment_at", "latent_only_weight", *STAGE_2_SWITCHES)
STAGE_3_KEYS = ("edge_mask_ratio", "edge_mask_schedule", "edge_mask_start", "edge_mask_end")

# By the stage, the default (total, each) of image tokens.
STUDENT_BUDGETS = {1: (2000, 1280), 2: (1500, 1280), 3: (2000, 2000)}
TEACHER_BUDGETS = {2: (2000, 1280), 3: (1000, 500)}
BESIDE_FIRST = (800, 800)  # for the other images, where the first has a budget of its own


class LatentSettings(Section):
    stage: Annotated[int, Field(ge=1, le=3)]
    """1 reads the auxiliary images, 2 learns latents beside them, and 3 learns latents without them."""
    slots: PositiveInt = 8
    """Stages 2 and 3: the number of latents in a block. The saved model records it."""
    observation_weight: PositiveFloat | None = None
    """The weight of an observation's tokens, where others have 1. By default it is 2 in stage 1, and then 4."""
    observations_only: bool = False
    """Stage 2: train on the observations' content and on no other text."""
    observation_tags: bool = False
    """Keep the observation tags as inputs, as the paper does. The model never learns to write them itself."""
    require_observation: bool = True
    """Whether a row with no observation after an auxiliary image is dropped."""

    teacher: Location | None = None
    """The frozen model or run to align with. Stage 2's is `model` by default. Stage 3 needs stage 2's result."""
    online_teacher: bool = False
    """Keep the teacher in memory and run it at every step, in place of caching its states before training."""
    teacher_image_tokens: ImageBudget | None = None
    """The teacher's image budget, where it is not `data.image_tokens`. It has the same keys."""
    alignment_weight: NonNegativeFloat = 2.0
    """Stages 2 and 3: α, the weight of the cosine distance to the teacher's states. At 0 there is no teacher."""
    alignment_layers: Literal["all", "last"] = "all"
    """The input embeddings and every layer's output, or the last output alone, which in stage 3 is the latent."""
    alignment_at: Literal["observations", "end"] = "observations"
    """Stage 2: where states are compared. `end` holds a block's last token to its image's in the teacher."""
    latent_only_weight: NonNegativeFloat = 2.0
    """Stage 2: λ. Alignment reaches the weights only through the latents, times λ; at 0 it takes every path."""

    hide_question_images: bool = False
    """Stage 2: hide the patches of the question's images from other tokens, but for slots that see their context."""
    slots_see_context: bool = True
    """Stage 2: whether slots see what comes before them, or only their own image and block."""
    hide_auxiliary_images: bool = True
    """Stage 2: show an auxiliary image's patches only to themselves and to their own slots."""
    hide_slots: bool = False
    """Stages 2 and 3: hide a block's slots from the tokens after them."""
    observations_see: View = "context"
    """Stage 2: what an observation's tokens see besides each other. Its first is predicted from outside it."""
    as_released: bool = False
    """Stages 2 and 3: take the masks and the cosine from Monet's released code, where that departs from its paper."""

    edge_mask_ratio: Share = 0.0
    """Stage 3: each step draws a share up to this of question patches, to hide from the text after the latents."""
    edge_mask_schedule: Literal["linear", "cosine"] | None = None
    """Stage 3: move that share from `edge_mask_start` to `edge_mask_end` over the run, in place of drawing it."""
    edge_mask_start: Share = 0.7
    """The scheduled share at the first step."""
    edge_mask_end: Share = 0.0
    """The share that the schedule ends at."""

    @property
    def emphasis(self) -> float:
        """`observation_weight`, or the stage's default."""
        return self.observation_weight or (2.0 if self.stage == 1 else 4.0)

    @property
    def has_teacher(self) -> bool:
        return self.stage > 1 and self.alignment_weight > 0

    @property
    def rules(self) -> Rules:
        """Who sees whom in the student's rows. They change nothing in stage 1, and only `hide_slots` acts in 3."""
        if self.stage == 1:
            return Rules()
        return Rules(**self.model_dump(include=set(Rules.__dataclass_fields__)))

    def image_budgets(self, given: ImageBudget) -> tuple[ImageBudget, ImageBudget | None]:
        """The student's and the teacher's: `data.image_tokens`, with the stage's defaults for what it leaves open."""

        def filled(budget: ImageBudget, defaults: tuple[int, int]) -> ImageBudget:
            total, each = BESIDE_FIRST if budget.first else defaults
            return budget.over(ImageBudget(total=total, each=each))

        teacher = self.teacher_image_tokens.over(given) if self.teacher_image_tokens else given
        student = filled(given, STUDENT_BUDGETS[self.stage])
        return student, filled(teacher, TEACHER_BUDGETS[self.stage]) if self.has_teacher else None

    def edge_mask_share(self, progress: float, draw: float) -> float:
        """ρ, from the share of the steps that are done and the step's uniform draw in [0, 1)."""
        if self.edge_mask_schedule is None:
            return self.edge_mask_ratio * draw
        left = 1 - progress if self.edge_mask_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.edge_mask_end + (self.edge_mask_start - self.edge_mask_end) * left

    def check_trainable(self) -> None:
        """`inspect` and `score` can do without a teacher."""
        if self.stage == 3 and self.has_teacher and self.teacher is None:
            raise SapwoodError("Stage 3 learns its latents from stage 2's result. Name that run as method.teacher.")

    def _aligned_tokens_see_slots(self) -> bool:
        view = self.observations_see if self.alignment_at == "observations" else "context"
        if self.hide_slots:
            return view == "question_text_and_slots"
        return view != "own_image" or self.observation_tags  # the opening tag is aligned too

    @model_validator(mode="after")
    def _settings_take_effect(self) -> Self:
        if self.stage != 2:
            self.refuse_changed(*STAGE_2_KEYS, because="it is for stage 2")
        if self.stage != 3:
            self.refuse_changed(*STAGE_3_KEYS, because="it is for stage 3")
        if self.stage == 1:
            keys = ("slots", "alignment_weight", "hide_slots", "as_released", *TEACHER_KEYS)
            self.refuse_changed(*keys, because="stage 1 has no latents and no teacher")
        if not self.alignment_weight:
            self.refuse_changed(*TEACHER_KEYS, because="alignment_weight is 0")
            if self.stage == 3:
                self.refuse_changed("as_released", because="alignment_weight is 0")
        if self.observations_only:
            self.refuse_changed("observation_weight", because="observations_only leaves no other token to outweigh")
        if self.edge_mask_schedule:
            self.refuse_changed("edge_mask_ratio", because="edge_mask_schedule sets the share")
        else:
            self.refuse_changed("edge_mask_start", "edge_mask_end", because="edge_mask_schedule is not set")
        if self.stage == 2 and self.has_teacher and self.latent_only_weight and not self._aligned_tokens_see_slots():
            raise ValueError(
                "the alignment reaches the weights only through the latents, which hide_slots or observations_see "
                "hides from the aligned tokens. Set latent_only_weight=0, or let them see the slots"
            )
        if self.as_released:
            for key in (*STAGE_2_SWITCHES, "hide_slots", "alignment_layers", "alignment_at"):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"as_released follows the released recipe, which leaves {key} unset. Remove one")
        return self
