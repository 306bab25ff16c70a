"""The step of `latent_sft`: a weighted cross-entropy, and from stage 2 on, alignment with a teacher."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from sapwood.client.passes import ForwardPass, LossTerm, RowAccumulator
from sapwood.config.latent import LatentSettings
from sapwood.data.records import Example
from sapwood.engine.latents import Ran, Row
from sapwood.engine.scorer import ForwardOptions, ForwardOutput
from sapwood.errors import SapwoodError
from sapwood.hub.latent_record import LatentRecord
from sapwood.methods.base import Context, StepPlan
from sapwood.methods.latent.lineage import check_packed, check_start
from sapwood.methods.latent.teacher import Alignment, Teacher
from sapwood.methods.supervised import Supervised
from sapwood.runtime.hashing import derive
from sapwood.trees.tree import Branch
from sapwood.trees.visibility import Flags, Role, Rules, attention_mask, dropped_patches


class LatentSFT(Supervised):
    def __init__(self, context: Context) -> None:
        config = context.config
        assert config.latent is not None
        self.settings = settings = config.latent
        self._seed, self._steps, self._alignment = config.train.seed, context.steps, Alignment(settings)
        check_start(config.model, settings.stage)
        if settings.stage > 1 and not any(
            Role.SLOT in np.asarray(e.tree.branches[0].roles) for e in context.data.train
        ):
            raise SapwoodError(
                f"No row of data.train has an auxiliary image, so stage {settings.stage} has no latents to learn. "
                "Add rows whose answers have a placeholder and an image, or use method=sft."
            )
        self.teacher = Teacher(context, settings) if settings.has_teacher else None
        self.reference_key = self.teacher.key if self.teacher else None
        super().__init__(context)
        slots = settings.slots if settings.stage > 1 else None
        if slots:
            check_packed(self.policy.scorer)
        record = LatentRecord(settings.stage, slots, settings.rules, observation_tags=settings.observation_tags)
        record.write(self.policy.model.generation_config)

    def plan_step(self, examples: Sequence[Example], step: int) -> StepPlan:
        settings = self.settings
        draw = np.random.default_rng(derive(self._seed, "edge mask", step)).random()
        share = settings.edge_mask_share((step - 1) / self._steps, draw)
        plan = self._plan(examples, step, share)
        is_masked = settings.edge_mask_ratio or settings.edge_mask_schedule
        return replace(plan, metrics={"edge_mask": LossTerm(share, 1)}) if is_masked else plan

    def plan_eval(self, examples: Sequence[Example], step: int) -> StepPlan:
        """With no edge mask, so that the figures of different steps compare."""
        plan = self._plan(examples, step, 0.0)
        if self.settings.stage == 1:
            return plan
        return replace(plan, metrics={"zeroed/text_loss": self._without_latents(examples, plan)})

    def _without_latents(self, examples: Sequence[Example], plan: StepPlan) -> LossTerm:
        """Each example's text loss with zeros for latents. A model that answers past them has the same as with them."""
        options, by_row = plan.passes[self.policy].options, RowAccumulator(len(examples))
        zeroed = ForwardOptions(latent_rows=[replace(row, zeroed=True) for row in options.latent_rows or ()])
        self.policy.run(by_row.watching(replace(super().plan_step(examples, 0).passes[self.policy], options=zeroed)))
        sums, counts = torch.tensor([row.get("loss", (0.0, 0.0)) for row in by_row.figures({}, self.policy.scorer)]).T
        return LossTerm(sums, counts.sum().item(), counts=counts)

    def _plan(self, examples: Sequence[Example], step: int, share: float) -> StepPlan:
        plain = super().plan_step(examples, step).passes[self.policy]
        trees = plain.trees

        def text_loss(output: ForwardOutput) -> LossTerm:
            term = plain.terms(output)["loss"]
            return replace(term, divisor=max(1.0, term.divisor))

        if self.settings.stage == 1:
            return StepPlan({self.policy: ForwardPass(trees, lambda output: {"text_loss": text_loss(output)})})
        targets = self.teacher(examples) if self.teacher else {}
        rows = [self._row(tree.branches[0], share, step, index) for index, tree in enumerate(trees)]
        options = ForwardOptions(latent_rows=rows, latent_layers=self._alignment.layers if targets else "last")
        forward_pass = ForwardPass(trees, lambda output: self._terms(output, text_loss(output), targets), options)
        return StepPlan({self.policy: forward_pass})

    def _row(self, branch: Branch, share: float, step: int, index: int) -> Row:
        dropped = dropped_patches(np.asarray(branch.roles), share, derive(self._seed, "edge mask", step, index))
        return student_row(branch, self.settings, dropped)

    def _terms(self, output: ForwardOutput, text: LossTerm, targets: Mapping[int, Tensor]) -> dict[str, LossTerm]:
        assert output.latent is not None
        settings, ran, terms = self.settings, output.latent, {}
        through_latents = _loss(text)
        if targets:
            pairs = [
                (own, targets[row])
                for row, own in zip(output.rows.tolist(), ran.watched, strict=True)
                if row in targets
            ]
            axis = 1 if settings.as_released else 2
            distance = sum((_distance(*pair, axis) for pair in pairs), torch.zeros((), device=output.mask.device))
            latent_only = settings.latent_only_weight if settings.stage == 2 else 0.0
            alignment = LossTerm(distance, len(targets), settings.alignment_weight)
            through_latents = through_latents + (latent_only or 1.0) * _loss(alignment)
            terms["alignment_loss"] = replace(alignment, values=distance.detach()) if latent_only else alignment
        if ran.fed.requires_grad:
            text = replace(
                text, values=torch.as_tensor(text.values).sum() + text.divisor * _proxy(through_latents, ran)
            )
        return {"text_loss": text, **terms}


def student_row(branch: Branch, settings: LatentSettings, dropped: Flags | None = None) -> Row:
    """A row of stage 2 or 3 under its masks, with the `dropped` patches as its edge mask."""
    roles, first_mask = np.asarray(branch.roles), None
    mask = attention_mask(roles, settings.rules, dropped)
    if settings.stage == 3 and settings.hide_slots:
        # Stage 3 produces its latents under no mask. The edge mask begins after the last of them anyway.
        first_mask = attention_mask(roles, Rules())
    if settings.stage == 2 and settings.as_released:
        first_mask = mask.lifted(np.isin(roles, (Role.AUXILIARY_PATCH, Role.AUXILIARY_FRAME, Role.START, Role.SLOT)))
    return Row(branch, mask, Alignment(settings).in_student(branch), first_mask)


def _loss(term: LossTerm) -> Tensor:
    return torch.as_tensor(term.values).sum() * (term.weight / term.divisor)


def _distance(student: Tensor, teacher: Tensor, axis: int) -> Tensor:
    """The mean of 1 − cos, taken across one axis of [layers, positions, width]."""
    return (1 - cosine_similarity(student.float(), teacher.to(student.device).float(), dim=axis)).mean()


def _proxy(loss: Tensor, ran: Ran) -> Tensor:
    """Zero, with the gradient of Σ z·stopgrad(∂loss/∂z): `loss` reaches the weights through the latents."""
    (gradient,) = torch.autograd.grad(loss, ran.fed, retain_graph=True, materialize_grads=True)
    proxy = (ran.produced.float() * gradient.float()).sum()
    return proxy - proxy.detach()
