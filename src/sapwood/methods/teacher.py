"""A teacher, which gives each trained token a divergence: a frozen model in memory, or one behind a server."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sapwood.client.client import TrainingClient
from sapwood.client.passes import ForwardPass, LossTerm
from sapwood.config.distill import Distillation, TeacherSettings, TeacherTerm
from sapwood.config.model import ModelSettings
from sapwood.data.records import Record
from sapwood.data.templates import Rendered, Renderer
from sapwood.engine.head.divergence import Divergence
from sapwood.engine.scorer import Comparison, ForwardOptions, ForwardOutput
from sapwood.errors import SapwoodError
from sapwood.methods.base import Context
from sapwood.methods.rl.rollouts import OldPolicy, Rollout
from sapwood.methods.supervised import token_weights
from sapwood.runtime.device import place
from sapwood.runtime.hashing import digest
from sapwood.sampling.servers import Servers
from sapwood.trees.tree import Branch, Tree

logger = logging.getLogger(__name__)

Views = dict[Branch, Branch]
"""The student's branches, each with the one that the teacher reads in its place."""

Estimate = Callable[[ForwardOutput], Tensor]
"""The divergence at each token of a pack."""

PROBE = "The 12 owls of Zürich ask: why not (x + y)?"


class Teacher(ABC):
    """It is made before any weights load, so that a mistake is quick."""

    key: str  # which a resumed run must match
    context_length: int | None = None

    def __init__(self, context: Context, settings: TeacherSettings) -> None:
        self._context, self._settings = context, settings

    @staticmethod
    def of(context: Context, settings: TeacherSettings) -> "Teacher":
        return (ServedTeacher if settings.has_served_teacher else LocalTeacher)(context, settings)

    def join(self, student: TrainingClient) -> None:
        context, self._student = self._context, student
        if context.config.samples and student.scorer.runner.controls.thinking(context.config.rollout):
            raise SapwoodError("A teacher cannot read the latents that this model thinks in. Remove method.teacher.")
        self.key = self._load()
        if not context.had_reference(self.key):
            raise SapwoodError(
                f"The teacher {self._settings.teacher} is not the one that the run in {context.config.output} started "
                f"with. Restore it, or go on in another output with train.from={context.config.output}."
            )

    def close(self) -> None:  # noqa: B027
        """Ends any connection."""

    @abstractmethod
    def _load(self) -> str:
        """Returns its key."""

    @abstractmethod
    def prepare(
        self, trees: Sequence[Tree], views: Views, options: ForwardOptions, weights: Tensor
    ) -> tuple[ForwardOptions, Estimate]:
        """What to ask of the student's pass over `trees`. `weights` are the divergences' own in the step's loss."""

    def added_to(self, own: ForwardPass, rollouts: Sequence[Rollout], shares: Tensor, divisor: int) -> ForwardPass:
        """An RL pass over `rollouts`, with this teacher's term. `shares` [rollouts] are their tokens' in its sum."""
        assert isinstance(self._settings, TeacherTerm)
        weight = self._settings.teacher_weight
        views = {branch: view for rollout in rollouts for branch, view in views_of(rollout).items()}
        owners = [row for row, rollout in enumerate(rollouts) for _ in rollout.branches]
        table, tokens = shares[owners, None] * token_weights(list(views)).to(shares), sum(r.length for r in rollouts)
        options, estimate = self.prepare(own.trees, views, own.options, table * (weight / divisor))

        def terms(output: ForwardOutput) -> dict[str, LossTerm]:
            divergence = estimate(output)
            return {
                **own.terms(output),
                "teacher_divergence": LossTerm(divergence, tokens),
                "distill_loss": LossTerm(divergence * output.select(table), divisor, weight),
            }

        return replace(own, terms=terms, options=options)

    def _cannot_compare(self, part: str) -> SapwoodError:
        name = self._settings.teacher
        return SapwoodError(
            f"The teacher {name} has another {part} than {self._context.config.model.name}, so their distributions "
            "cannot be compared. Train on its text: have it answer the prompts with `sapwood generate`, and "
            "give its output to method=sft."
        )


class LocalTeacher(Teacher):
    def __init__(self, context: Context, settings: TeacherSettings) -> None:
        super().__init__(context, settings)
        assert context.config.teacher is not None
        self._model: ModelSettings = context.config.teacher
        self._renderer = context.data.renderer if self._is_self else Renderer.load(self._model)
        self.context_length = self._renderer.context_length
        if not self._is_self:
            self._check_tokens()
            self._check_images()
            self._check_lengths()

    @property
    def _is_self(self) -> bool:
        return self._model is self._context.config.model

    def _check_tokens(self) -> None:
        config, data, name = self._context.config, self._context.data, self._model.name
        ours, theirs = (each.tokenizer.get_vocab().items() for each in (data.renderer, self._renderer))
        if ours < theirs:  # as a base model may lack the tokens that its chat model was given
            raise SapwoodError(
                f"The tokenizer of the teacher {name} has more tokens, such as {min(theirs - ours)[0]}. "
                f"Give the student those too, with model.tokenizer={name}."
            )
        if ours != theirs:
            raise self._cannot_compare("tokenizer")
        is_chosen = config.data.template or config.data.template_options or data.renderer.system
        has_own = "template" in data.used and self._renderer.has_chat_template and not is_chosen
        if has_own and _chat_prompt(self._renderer) != _chat_prompt(data.renderer):
            logger.warning(
                "The teacher reads chats in the student's template, which is not its own. "
                "To have both use the teacher's, set data.template=%s.",
                name,
            )

    def _check_images(self) -> None:
        data, name = self._context.data, self._model.name
        ours, theirs = data.renderer.image_processor, self._renderer.image_processor
        if not (ours and any(each.table.index["images"].any() for each in (data.train, data.eval))):
            return
        if theirs is None:
            raise SapwoodError(f"The rows have images, and the teacher {name} takes none. Name one that does.")
        if theirs.fingerprint != ours.fingerprint:
            raise self._cannot_compare("image processor")

    def _check_lengths(self) -> None:
        config, data, limit = self._context.config, self._context.data, self.context_length
        longest = max(int(each.table.index["depth"].max(initial=0)) for each in (data.train, data.eval))
        longest += config.rollout.max_new_tokens if data.kind == "prompts" else 0
        if config.rollout.has_episodes or data.train[0].teacher:
            longest = data.max_length
        if limit and longest > limit:
            raise SapwoodError(
                f"A sequence may have {longest:,} tokens, and the context of the teacher {self._model.name} holds "
                f"{limit:,}. Set data.max_length={limit}."
            )

    def _load(self) -> str:
        if self._is_self:
            self._scorer = self._student.reference
        else:
            setup = replace(self._context.setup, placement=place(self._model))
            self._scorer = TrainingClient.frozen(setup, self._model).scorer
        unshared = range(self._renderer.vocabulary_size, self._context.data.renderer.vocabulary_size)
        self._student.scorer.runner.controls.unshared = tuple(unshared)
        return self._scorer.fingerprint().weights

    def prepare(
        self, trees: Sequence[Tree], views: Views, options: ForwardOptions, weights: Tensor
    ) -> tuple[ForwardOptions, Estimate]:
        settings, size = self._settings, self._renderer.vocabulary_size
        if (highest := max(branch.ids.max() for tree in trees for branch in tree.branches)) >= size:
            raise SapwoodError(
                f"A sequence has the token id {highest:,}, and the teacher has only {size:,} embeddings. "
                "Remove it from the rows, or sample without rollout.server, which cannot be kept from it."
            )
        temperature = settings.temperature if isinstance(settings, Distillation) else 1.0
        divergence = Divergence(settings.divergence, settings.jsd_beta, temperature)
        comparison = Comparison(self._scorer, divergence, weights, views)
        return replace(options, comparison=comparison), lambda output: output.tokens["divergence"]


class ServedTeacher(Teacher):
    """It scores only the sampled tokens. With d = log q − log p at one, d estimates the reverse KL and d·∇log q its
    gradient, so −d serves as that token's advantage."""

    def __init__(self, context: Context, settings: TeacherSettings) -> None:
        super().__init__(context, settings)
        self._servers, tokenizer = Servers([str(settings.teacher)], "method.teacher"), context.data.renderer.tokenizer
        if self._servers.encode(PROBE) != tokenizer.encode(PROBE, add_special_tokens=False):
            self.close()
            raise self._cannot_compare("tokenizer")

    def _load(self) -> str:
        return digest(self._servers.model)

    def close(self) -> None:
        self._servers.close()

    def prepare(
        self, trees: Sequence[Tree], views: Views, options: ForwardOptions, weights: Tensor
    ) -> tuple[ForwardOptions, Estimate]:
        branches = [views[branch] for tree in trees for branch in tree.branches]
        rows = self._student.map(branches, self._servers.score)
        table = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(weights.device)
        old_policy = OldPolicy(like=table)

        def estimate(output: ForwardOutput) -> Tensor:
            ratio = (output.logp - old_policy.logp(output)).exp()
            return ratio * (output.logp.detach() - output.select(table))

        return replace(options, logp=True), estimate


def views_of(rollout: Rollout) -> Views:
    prompt = rollout.teacher_prompt
    return {branch: branch.after(prompt.branches[0]) if prompt else branch for branch in rollout.branches}


def _chat_prompt(renderer: Renderer) -> list[int] | None:
    record = Record([{"role": "user", "content": "Hi"}])
    (rendered,) = renderer.render([record], "prompts", max_length=1 << 20, truncation="drop")
    return rendered.tree.branches[0].ids.tolist() if isinstance(rendered, Rendered) and rendered.tree else None
