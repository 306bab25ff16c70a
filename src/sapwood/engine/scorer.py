"""The one scoring path: trees in, a number for each trained token out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sapwood.distributed.state import ParallelState
from sapwood.engine.attention.context_parallel import ContextParallelShard
from sapwood.engine.balance import balancing_loss, experts_per_token
from sapwood.engine.head.divergence import Divergence, Heads
from sapwood.engine.head.lm_head import CHUNK_LOGITS, Statistic, entropy, kl_to, likeliest, read_targets
from sapwood.engine.latents import Layers, Ran, Row, run_latent, within_budget
from sapwood.engine.memory import Backoff
from sapwood.engine.runner import HiddenStates, ModelRunner
from sapwood.models.adapters.adapter import Adapter
from sapwood.models.identity import Fingerprint, fingerprint
from sapwood.runtime.device import send
from sapwood.trees.packing import Indices, deal_trees, group_packed, group_padded
from sapwood.trees.stages import group_staged
from sapwood.trees.tree import Branch, Distribution, Tree

Result = TypeVar("Result")
Placed = tuple[Tree, int]  # with its first branch's index among all those of the step


class Divisible(Tree):
    """Its loss is a sum over its branches, so they need not run together."""


@dataclass(frozen=True)
class Comparison:
    """Asks for the `divergence` from a teacher at each trained token. One backward pass must follow each pack."""

    teacher: "Scorer"
    divergence: Divergence
    grad_output: Tensor  # [branches, trained tokens], the loss's gradient at each
    views: Mapping[Branch, Branch]  # what the teacher reads in place of a branch: it trains the same tokens


@dataclass(frozen=True)
class ForwardOptions:
    """What to compute besides the log-probabilities, and under which distribution."""

    distribution: Distribution = field(default_factory=Distribution)
    entropy: bool = False
    kl_to: "Scorer | None" = None  # the exact KL to this model
    comparison: Comparison | None = None
    logp: bool = True  # a loss of the divergence alone needs none
    balance: bool = False  # the mixture-of-experts balancing loss
    likeliest: bool = False  # the id of the token that the model ranks first
    statistics: Mapping[str, Statistic] = field(default_factory=dict)  # any others, by their names in the output
    latent_sigma: float | None = None  # for trained slots, whose `logp` is −‖latent − the state before it‖² / 2σ²
    # [branches, trained tokens]. A loss that is linear in `logp` may state its gradient, which the head then forms
    # at once. One backward pass must follow each pack.
    grad_output: Tensor | None = None
    latent_rows: Sequence[Row] | None = None  # for each tree, where its slots take the model's own states as inputs
    latent_layers: Layers = "last"  # whose hidden states such rows give

    def scaled(self, factor: float) -> "ForwardOptions":
        """For a loss that is `factor` times the one whose gradients are stated here."""
        own, other = self.grad_output, self.comparison
        comparison = replace(other, grad_output=other.grad_output * factor) if other else None
        return replace(self, grad_output=None if own is None else own * factor, comparison=comparison)


@dataclass(frozen=True)
class ForwardOutput:
    """A pack's results. Token tensors are [branches, trained tokens], left-aligned and zero where masked."""

    rows: Tensor  # [branches], each branch's index among all those of the step. It stays on the host.
    places: Tensor  # `rows` on the device
    mask: Tensor
    # `logp`, and on request `entropy`, `kl` and `divergence`. A classifier gives its output before each token as
    # `value`, and after it as `score`.
    tokens: dict[str, Tensor]
    size: int  # the number of tokens that ran
    balance: Tensor | None = None
    latent: Ran | None = None

    @property
    def logp(self) -> Tensor:
        return self.tokens["logp"]

    def select(self, targets: Tensor) -> Tensor:
        """This pack's part of a tensor over the whole step: [branches] or [branches, trained tokens]."""
        return targets[self.places] if targets.ndim == 1 else targets[self.places, : self.mask.shape[1]]

    def store(self, table: Tensor, values: Tensor) -> None:
        """Writes `values` into this pack's part of a token tensor over the whole step."""
        table[self.places, : self.mask.shape[1]] = values


@dataclass(frozen=True)
class Scorer:
    runner: ModelRunner
    micro_batch_tokens: int  # tokens in a pack
    chunk_size: int | None = None  # positions in a chunk of the head
    backoff: Backoff = field(default_factory=Backoff)

    @property
    def device(self) -> torch.device:
        return self.runner.model.device

    @property
    def processes(self) -> ParallelState:
        return self.runner.parallel.processes

    def fingerprint(self, adapter: Adapter | None = None) -> Fingerprint:
        return fingerprint(self.runner.model, adapter, self.runner.parallel.fsdp)

    @property
    def budget(self) -> int:
        """The tokens in a pack from now on, which are fewer once the device has run out of memory."""
        return min(self.micro_batch_tokens, self.backoff.limit or self.micro_batch_tokens)

    def __call__(self, trees: Sequence[Tree], options: ForwardOptions = ForwardOptions()) -> Iterator[ForwardOutput]:
        """Scores this process's share of `trees`, a pack at a time. A tree's branches stay together and in order."""
        parallel, offsets = self.runner.parallel, [0, *accumulate(len(tree.branches) for tree in trees)]
        shares = [[(trees[i], offsets[i]) for i in share] for share in deal_trees(trees, self.processes.dp_size)]
        own = shares[self.processes.dp_rank]
        if (latent_rows := options.latent_rows) is not None:

            def read(ran: Ran, pack: list[int]) -> ForwardOutput:
                return replace(self._read(ran.states, [latent_rows[i].branch for i in pack], pack, options), latent=ran)

            # The number of passes depends on the rows, so processes cannot gather weights in step with each other.
            with parallel.gathered():
                yield from self._each_latent(latent_rows, [row for _, row in own], options.latent_layers, read)
            return

        def score(pack: list[Placed]) -> ForwardOutput:
            rows = [first + index for tree, first in pack for index in range(len(tree.branches))]
            branches = [branch for tree, _ in pack for branch in tree.branches]
            return parallel.forward(partial(self._score, branches, rows, options))

        yield from self.backoff.each(own, self._packs, self._size_if_divisible, score)
        if parallel.in_lockstep:
            counts = [len(self._packs(share)) for share in shares]
            for _ in range(counts[self.processes.dp_rank], max(counts)):
                self._keep_step(int(trees[0].branches[0].ids[-1]), options.scaled(0))

    def _each_latent(
        self, rows: Sequence[Row], share: Sequence[int], layers: Layers, read: Callable[[Ran, list[int]], Result]
    ) -> Iterator[Result]:
        return self.backoff.each(
            share,
            lambda indices: within_budget(rows, indices, self.budget),
            lambda pack: self._size_if_divisible([(Tree((rows[index].branch,)), index) for index in pack]),
            lambda pack: read(run_latent(self.runner, [rows[index] for index in pack], layers), pack),
        )

    @torch.no_grad()
    def hidden_states(self, rows: Sequence[Row], layers: Layers) -> list[Tensor]:
        """For each row with latents, its watched states [layers, positions, width], on the host."""

        def read(ran: Ran, pack: list[int]) -> list[Tensor]:
            return [states.to("cpu", copy=True).contiguous() for states in ran.watched]

        def run(own: Sequence[Row]) -> list[Tensor]:
            return [states for each in self._each_latent(own, range(len(own)), layers, read) for states in each]

        with self.runner.parallel.gathered():
            return self.processes.dp_map(rows, run, runs_model=True)

    def _keep_step(self, token: int, options: ForwardOptions) -> None:
        """Takes part in the gathering and reducing of a pack that only other processes have, and adds nothing."""
        output = self.runner.parallel.forward(partial(self._score, [Branch.completion([token], [token])], [0], options))
        if torch.is_grad_enabled():
            (0 * next(iter(output.tokens.values())).sum()).backward()

    @torch.no_grad()
    def table(
        self,
        trees: Sequence[Tree],
        name: str | Callable[[ForwardOutput], Tensor] = "logp",
        options: ForwardOptions = ForwardOptions(),
    ) -> Tensor:
        """One of `ForwardOutput.tokens`, or a function of them, with no gradient: [all branches, trained tokens]."""
        counts = [branch.trained_count for tree in trees for branch in tree.branches]
        table = torch.zeros(len(counts), max(counts, default=0), device=self.device)
        for output in self(trees, options):
            output.store(table, name(output) if callable(name) else output.tokens[name])
        return self.processes.all_reduce(table)

    def sums(self, trees: Sequence[Tree]) -> list[list[float]]:
        """For each tree, the summed log-probability of each of its branches."""
        counts = [len(tree.branches) for tree in trees]
        sums = torch.zeros(sum(counts), device=self.device)
        with torch.no_grad():
            for output in self(trees):
                sums[output.places] = output.logp.sum(1)
        return [part.tolist() for part in self.processes.all_reduce(sums).cpu().split(counts)] if trees else []

    def split(self, tree: Tree, limit: int | None = None) -> list[Tree]:
        """`tree` as runs of consecutive branches that fit the budget, for losses that are sums over branches."""
        parts: list[list[Branch]] = []
        for branch in tree.branches:
            if parts and self._fit_together(Tree((*parts[-1], branch)), limit):
                parts[-1].append(branch)
            else:
                parts.append([branch])
        return [Divisible(tuple(part)) for part in parts]

    def _fit_together(self, tree: Tree, limit: int | None) -> bool:
        if len({self._is_long(len(branch)) for branch in tree.branches}) > 1:
            return False
        if self.runner.path == "plain":
            return len(tree.branches) * tree.depth <= (limit or self.micro_batch_tokens)
        # Every part runs the prompt again, so a prompt over the budget still gets as many tokens of completions.
        size = tree.size if self.runner.packed else self._staged_cost(tree.branches)
        return size <= (limit or max(self.micro_batch_tokens, 2 * tree.branches[0].prompt_length))

    def _staged_cost(self, branches: Sequence[Branch]) -> int:
        return self.runner.cuts(branches).cost

    def _is_long(self, depth: int) -> bool:
        boundary = self.runner.regime_boundary
        return boundary is not None and depth > boundary

    def _packs(self, share: Sequence[Placed]) -> list[list[Placed]]:
        regimes: dict[bool, list[Placed]] = {}
        for whole, first in share:
            limit = self.backoff.limit if isinstance(whole, Divisible) else None
            for tree in self.split(whole, limit) if limit else [whole]:
                regimes.setdefault(self._is_long(tree.depth), []).append((tree, first))
                first += len(tree.branches)
        groupers: dict[str, Callable[[Sequence[Tree], int], list[list[int]]]] = {
            "fast": group_packed,
            "forked": partial(group_staged, cost=self._staged_cost),
            "plain": group_padded,
        }
        return [
            [placed[member] for member in members]
            for placed in regimes.values()
            for members in groupers[self.runner.path]([tree for tree, _ in placed], self.budget)
        ]

    def _size_if_divisible(self, pack: list[Placed]) -> int:
        """Processes that gather weights or share a pack wait for each other within it, so none can start it over."""
        parallel, (tree, _) = self.runner.parallel, pack[0]
        is_divisible = len(pack) > 1 or (isinstance(tree, Divisible) and len(tree.branches) > 1)
        if not is_divisible or parallel.fsdp or parallel.context:
            return 0
        return min(sum(tree.size for tree, _ in pack), max(self.budget, tree.size))

    def _run(self, branches: list[Branch], options: ForwardOptions) -> HiddenStates:
        if not self.runner.model.can_generate():
            wanted = [np.flatnonzero(branch.trained | np.r_[branch.trained[1:], False]) for branch in branches]
            return self.runner(branches, routers=options.balance, wanted=wanted)
        wanted = [np.flatnonzero(branch.trained) - 1 for branch in branches]
        # A branch's last token predicts nothing. It runs only where something else depends on it.
        if not options.balance and self.runner.regime_boundary is None:
            branches = [branch.prefix(max(1, len(branch) - 1)) for branch in branches]
        return self.runner(branches, routers=options.balance, wanted=wanted)

    def _score(self, branches: list[Branch], rows: list[int], options: ForwardOptions) -> ForwardOutput:
        return self._read(self._run(branches, options), branches, rows, options)

    def _read(
        self, states: HiddenStates, branches: list[Branch], rows: list[int], options: ForwardOptions
    ) -> ForwardOutput:
        """The scores of a pack that has run. `rows` are its branches' indices among those of the step."""
        counts = np.array([branch.trained_count for branch in branches])
        real = np.arange(counts.max()) < counts[:, None]
        # Indexing by the mask itself would make the host wait for a GPU to count its entries.
        mask, cells, places = (send(each, self.device) for each in (real, np.flatnonzero(real), np.array(rows)))

        def stated(table: Tensor) -> Tensor:
            return table[places, : real.shape[1]].take(cells)

        flat = {}
        if not self.runner.model.can_generate():
            flat = self._read_values(states, branches)
        elif options.logp:
            known = None if self.runner.parallel.context else options.grad_output
            flat = self._read_logits(states, branches, options, None if known is None else stated(known))
        if comparison := options.comparison:
            flat["divergence"] = self._compare(states, branches, comparison, stated(comparison.grad_output))
        tokens = {
            name: own.new_zeros(real.size).index_copy(0, cells, own).view(real.shape) for name, own in flat.items()
        }
        top_k = experts_per_token(self.runner.model)
        balance = balancing_loss(states, top_k) if options.balance and top_k else None
        return ForwardOutput(torch.tensor(rows), places, mask, tokens, len(states.values), balance)

    def _read_values(self, states: HiddenStates, branches: list[Branch]) -> dict[str, Tensor]:
        values = self.runner.model.score(states.values).float()[:, 0]
        own = np.concatenate([path[branch.trained] for path, branch in zip(states.paths, branches, strict=True)])
        return {"value": values[send(_sources(states, branches), self.device)], "score": values[send(own, self.device)]}

    def _read_logits(
        self, states: HiddenStates, branches: list[Branch], options: ForwardOptions, grad_output: Tensor | None
    ) -> dict[str, Tensor]:
        tokens = np.concatenate([branch.ids[branch.trained] for branch in branches]).astype(np.int64)
        shard = ContextParallelShard(self.runner.parallel.context, len(tokens))
        # A position that several branches share is projected once.
        own = _sources(states, branches)[shard.indices]
        positions, firsts, sources = np.unique(own, return_index=True, return_inverse=True)
        statistics = {**options.statistics, **({"entropy": entropy} if options.entropy else {})}
        if options.likeliest:
            statistics["likeliest"] = likeliest
        other, temperature, banned = None, options.distribution.temperature, options.distribution.banned
        if options.kl_to is not None:
            with torch.no_grad():
                other = options.kl_to._run(branches, ForwardOptions())
            matching = other.values[send(_sources(other, branches)[shard.indices][firsts], self.device)]
            statistics["kl"] = kl_to(replace(options.kl_to.runner.head, banned=banned), matching, temperature)
        read = read_targets(
            replace(self.runner.head, banned=banned),
            states.values.index_select(0, send(positions, self.device)),
            sources,
            tokens[shard.indices],
            chunk_size=self._chunk_size,
            temperature=temperature,
            statistics=statistics,
            grad_output=grad_output,
        )
        flat = {name: shard.joined(values) for name, values in read.items()}
        return _at_slots(flat, states, other, branches, options)

    @property
    def _chunk_size(self) -> int:
        vocabulary = self.runner.model.config.get_text_config().vocab_size
        return self.chunk_size or max(1, CHUNK_LOGITS[self.device.type] // vocabulary)

    def _compare(self, states: HiddenStates, branches: list[Branch], asked: Comparison, grad_output: Tensor) -> Tensor:
        targets, theirs = asked.teacher._predicting([asked.views.get(branch, branch) for branch in branches])
        # A position is compared once if the branches that share it share the teacher's too.
        pairs, inverse = np.unique(_sources(states, branches).astype(np.int64) << 32 | theirs, return_inverse=True)
        restore = send(inverse, self.device)
        # Processes that split a pack sum their gradients. Their padding repeats the last pair, and has none.
        shard = ContextParallelShard(self.runner.parallel.context, len(pairs), pad=-1)
        copies = self.processes.settings.context
        sums = grad_output.new_zeros(len(pairs) + 1).index_add_(0, restore, grad_output, alpha=copies)
        mine = np.arange(len(pairs)) if isinstance(shard.indices, slice) else shard.indices
        own, other, places = (send(each, self.device) for each in (pairs[mine] >> 32, pairs[mine] & 0xFFFFFFFF, mine))
        heads = Heads(self.runner.head, asked.teacher.runner.head, asked.divergence, self._chunk_size)
        return shard.joined(heads(states.values.index_select(0, own), targets[other], sums[places]))[restore]

    @torch.no_grad()
    def _predicting(self, branches: list[Branch]) -> tuple[Tensor, Indices]:
        """States, and the one that predicts each trained token. `branches` are another model's pack, so may not fit."""
        whole, values, sources = Tree(tuple(branches)), list[Tensor](), []
        parts = [whole] if self._fit_together(whole, None) else self.split(whole)
        most = max(self.processes.dp_gather(len(parts))) if self.runner.parallel.in_lockstep else 0
        for _ in range(len(parts), most):  # every pass gathers weights, so a process with fewer adds idle ones
            self._run([Branch.completion(branches[0].ids[-1:], branches[0].ids[-1:])], ForwardOptions())
        for part in parts:
            states = self._run(list(part.branches), ForwardOptions())
            positions, inverse = np.unique(_sources(states, list(part.branches)), return_inverse=True)
            sources.append(inverse + sum(map(len, values)))
            values.append(states.values[send(positions, self.device)])
        return torch.cat(values), np.concatenate(sources)


def _at_slots(
    flat: dict[str, Tensor],
    states: HiddenStates,
    other: HiddenStates | None,
    branches: list[Branch],
    options: ForwardOptions,
) -> dict[str, Tensor]:
    """A slot holds no token, but a latent under a Gaussian around the state before it (arXiv 2511.21395)."""
    thinkers = [b.latents[b.trained[b.slots]] for b in branches if b.latents is not None]
    if not any(map(len, thinkers)):
        return flat
    if options.latent_sigma is None:
        raise ValueError("a trained slot has no log-probability without ForwardOptions.latent_sigma")
    is_slot = np.concatenate([np.isin(np.flatnonzero(b.trained), () if b.slots is None else b.slots) for b in branches])
    device = states.values.device
    means = states.values[send(_sources(states, branches)[is_slot], device)].float()
    scale = 2 * options.latent_sigma**2
    values = {"logp": -(send(np.concatenate(thinkers), device) - means).square().sum(1) / scale}
    values["entropy"] = torch.zeros_like(values["logp"])  # it is a constant
    if other is not None:
        others = other.values[send(_sources(other, branches)[is_slot], device)].float()
        values["kl"] = (means - others).square().sum(1) / scale
    slots = send(np.flatnonzero(is_slot), device)
    return flat | {name: flat[name].index_copy(0, slots, values[name]) for name in flat.keys() & values.keys()}


def _sources(states: HiddenStates, branches: list[Branch]) -> Indices:
    """For each trained token, branch after branch, the position that predicts it."""
    pairs = zip(states.paths, branches, strict=True)
    return np.concatenate([path[np.flatnonzero(branch.trained) - 1] for path, branch in pairs])
