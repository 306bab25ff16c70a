"""From settings to examples: read each source, render it into the cache, then split and mix."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np

from sapwood.config.data import DataSettings, ImageBudget, Source
from sapwood.config.latent import LatentSettings
from sapwood.config.root import Config
from sapwood.data import mixing, totals, unread
from sapwood.data.building import open_store
from sapwood.data.encoding import Job
from sapwood.data.formats.convert import mismatch
from sapwood.data.formats.fields import Fields, known_columns
from sapwood.data.formats.recognise import recognise
from sapwood.data.readers.sources import Rows
from sapwood.data.records import Example, Kind, RowError
from sapwood.data.saving import save_mix
from sapwood.data.store import Status
from sapwood.data.table import Examples, Part, RowResult, Table
from sapwood.data.templates import Renderer
from sapwood.data.vision.finding import Finder
from sapwood.data.vision.processor import SUPPORTED
from sapwood.data.wording import listed, printable
from sapwood.errors import SapwoodError
from sapwood.hub.source import Model
from sapwood.runtime.hashing import digest
from sapwood.trees.tree import Tree

logger = logging.getLogger(__name__)


DEFAULT_MAX_LENGTH = 4096
_SAMPLE = 100
_APPLIES_TO = {
    "config": "a Hub dataset or a workbook",
    "split": "a Hub dataset or a folder",
    "revision": "a Hub dataset",
    "encoding": "a JSON, CSV or text file",
    "text_unit": "a plain text file",
}


@dataclass(frozen=True)
class Prepared:
    kind: Kind
    train: Examples  # mixed, and not yet shuffled
    eval: Examples
    renderer: Renderer
    max_length: int

    @cached_property
    def fingerprint(self) -> str:
        """Changes when any training or eval example does, or their order."""
        return digest(self.kind, *(e.table.content_keys(e.units).tobytes() for e in (self.train, self.eval)))

    @property
    def used(self) -> set[str]:
        """Each `Usage` of any training row, which decides what a saved tokenizer gains."""
        parts = self.train.table.parts
        if any(part.job.for_episodes for part in parts):  # whose tools and images show only once they are played
            return {"template", "fallbacks", *(["images"] if self.renderer.image_processor else [])}
        return {used for part in parts for used in part.store.summary.used}

    def pinned(self, record: dict[str, Any]) -> dict[str, Any]:
        """A run's settings, in which each Hub data set with no revision has the commit that was read."""
        data, parts = record["data"], (*self.train.table.parts, *self.eval.table.parts)
        hubs = [part.rows.hub for part in parts if part.rows.hub and part.rows.settings.revision is None]
        commits = {hub.repository.name: hub.repository.commit for hub in hubs}

        def pin(source: dict[str, Any]) -> dict[str, Any]:
            return source | {"revision": source.get("revision") or commits[source["path"]]}

        sources = {key: data[key] for key in ("train", "eval") if data[key]}
        pinned = {key: [pin(s) if s["path"] in commits else s for s in each] for key, each in sources.items()}
        return record | {"data": data | pinned}

    def totals(self) -> list[str]:
        lines = totals.total_lines(self.kind, self.train, self.eval, self.max_length)
        return [printable(line) for line in lines]

    def rows(self) -> Iterator[RowResult]:
        """Every training input row in file order, before mixing and splitting."""
        table = self.train.table
        places = (
            (source, file, number)
            for source, part in enumerate(table.parts)
            for file, number in zip(part.store.index["file"], part.store.index["number"], strict=True)
        )
        for number, (_, members) in enumerate(groupby(enumerate(places), itemgetter(1)), 1):
            yield _as_one([table.result(row) for row, _ in members], number)


def _as_one(results: list[RowResult], number: int) -> RowResult:
    """An input row that holds several examples has the branches of them all."""
    if len(results) == 1:
        return replace(results[0], row=number)
    examples = [result.example for result in results if result.example]
    reason = "; ".join(dict.fromkeys(result.reason for result in results if result.reason)) or None
    if not examples:
        return replace(results[0], row=number, reason=reason)
    tree = Tree(tuple(branch for example in examples for branch in example.tree.branches))
    example = replace(examples[0], tree=tree, labels=tuple(label for each in examples for label in each.labels))
    status: Status = "ok" if all(result.status == "ok" for result in results) else "truncated"
    return replace(results[0], row=number, status=status, reason=reason, example=example)


def prepare(
    settings: DataSettings,
    model: Model,
    kind: Kind | None,
    seed: int,
    *,
    reserve: int = 0,
    allow_empty: bool = False,
    whole_chats: bool = False,
    latent: LatentSettings | None = None,
    judged: Config | None = None,
    resumes: bool = False,
) -> Prepared:
    """With no `kind`, the first source's rows decide it. `reserve` tokens stay free for a prompt's completion.

    The columns that the rewards and metrics of `judged` read count as used.
    """
    train_rows = _open_sources(settings, settings.train, "data.train")
    eval_rows = _open_sources(settings, settings.eval or (), "data.eval")
    _refuse_ignored(settings, [*settings.train, *(settings.eval or ())], train_rows + eval_rows)
    renderer = load_renderer(model, settings, whole_chats=whole_chats, latent=latent if kind == "latent" else None)
    train_rows[0].limit = settings.limit
    kind = kind or _kind_held(train_rows[0]) or "supervised"
    if kind == "latent" and latent is None:  # only a stage says how such rows are laid out
        kind = "supervised"
    reserve = reserve if kind == "prompts" else 0
    for_episodes = kind == "prompts" and judged is not None and judged.rollout.has_episodes
    max_length = max_length_of(settings.max_length, renderer.context_length, reserve)

    def render(sources: list[Rows], limit: int | None, may_be_empty: bool) -> Table:
        parts: list[Part] = []
        for rows in sources:
            rows.limit = None if limit is None else limit - sum(len(part.store) for part in parts)
            if rows.limit == 0:
                logger.warning("data.limit was reached before %s, so none of its rows are used.", rows.name)
                continue
            parts.append(_render(rows, settings, renderer, kind, max_length, reserve, for_episodes))
            if not may_be_empty:
                _refuse_empty(parts[-1])
        return Table(parts, merge=kind == "scored")

    table = render(train_rows, settings.limit, allow_empty)
    if eval_rows:
        train, eval_set = mixing.mix(table, seed), mixing.mix(render(eval_rows, None, allow_empty), seed)
    else:
        fraction = settings.eval_fraction
        eval_set = mixing.hold_out(table, fraction, seed) if fraction else Examples(table, table.units[:0])
        train = mixing.mix(table, seed, without=eval_set.units)
    if judged and isinstance(judged.rollout.environment, dict):
        _check_environments(chain(train, eval_set), judged.rollout.environment)
    parts = [*table.parts, *(eval_set.table.parts if eval_rows else ())]
    if not resumes:  # a run that started on such rows must be able to end
        unread.refuse_promptless(parts)
    unread_lines = unread.check(parts, judged)
    for warning in dict.fromkeys([*unread_lines, *totals.warning_lines(kind, train, eval_set)]):
        logger.warning("%s", printable(warning))
    if settings.save_mix:
        save_mix(settings.save_mix, kind, train, eval_set)
    return Prepared(kind, train, eval_set, renderer, max_length)


def _check_environments(examples: Iterable[Example], names: Collection[str]) -> None:
    for example in examples:
        if str(name := example.columns.get("environment")) not in names:
            fault = "it has no 'environment'" if name is None else f"its 'environment' is {name!r:.60}"
            remedy = f"Give it one of the names in rollout.environment: {listed(list(names))}"
            raise SapwoodError(printable(f"{example.origin}: {fault}. {remedy}."))


def _open_sources(settings: DataSettings, sources: Sequence[Source], key: str) -> list[Rows]:
    resolved = [settings.resolve(source) for source in sources]
    keys = [key] if len(sources) == 1 else [f"{key}[{index}]" for index in range(len(sources))]
    return [Rows(source, name, known_columns(source)) for source, name in zip(resolved, keys, strict=True)]


def _refuse_ignored(settings: DataSettings, sources: list[Source], opened: list[Rows]) -> None:
    applicable = [rows.applicable for rows in opened]
    for key, target in _APPLIES_TO.items():
        for source, rows, keys in zip(sources, opened, applicable, strict=True):
            if getattr(source, key) is not None and key not in keys:
                raise SapwoodError(f"'{key}' applies to {target}, which {rows.name} is not. Remove it.")
        if getattr(settings, key) is not None and not any(key in keys for keys in applicable):
            raise SapwoodError(f"data.{key} applies to {target}, and no source is one. Remove it.")


def max_length_of(asked: int | None, context: int | None, reserve: int) -> int:
    if asked is not None and context is not None and asked > context:
        raise SapwoodError(f"data.max_length is {asked:,}, but the model's context holds {context:,} tokens. Lower it.")
    default = DEFAULT_MAX_LENGTH + reserve
    length = asked or min(default, context or default)
    if reserve >= length:
        raise SapwoodError(
            f"A completion may take {reserve:,} tokens, which leaves no room for a prompt in {length:,}. "
            f"Lower rollout.max_new_tokens{', or raise data.max_length' if length != context else ''}."
        )
    return length


def _kind_held(rows: Rows) -> Kind | None:
    """The kind of most of a source's first rows; None if none of them is sound."""
    kinds: Counter[Kind] = Counter()
    for row in islice((row for row in rows if row.values is not None or row.malformed), _SAMPLE):
        try:
            if row.values is not None:
                kinds[recognise(Fields(row.values, rows.settings), rows.settings).kind] += 1
        except RowError:
            continue  # it is reported, with its place, when it is rendered
    return max(kinds, key=lambda kind: (kinds[kind], kind != "prompts", kind != "supervised"), default=None)


def _render(
    rows: Rows, settings: DataSettings, renderer: Renderer, kind: Kind, max_length: int, reserve: int, episodes: bool
) -> Part:
    holds = _kind_held(rows)
    if holds and (problem := mismatch(holds, kind)):
        columns = next(row.values for row in rows if row.values)
        raise SapwoodError(printable(f"{rows.name}: {problem} Its columns are {listed(list(columns))}."))
    job = Job(
        renderer,
        rows.settings.for_rows(),
        rows.names,
        holds,
        kind,
        max_length,
        reserve,
        settings.truncation,
        settings.skip_malformed,
        Finder(rows.image_folders, settings.allow_image_urls),
        for_episodes=episodes,
    )
    return Part(rows, job, open_store(rows, job, workers=settings.workers, cached=settings.cache))


def _refuse_empty(part: Part) -> None:
    table = Table([part], merge=False)
    if not len(table):
        raise SapwoodError(f"{part.rows.name} has no rows. Check that it is the right file, and that it is whole.")
    if not len(table.units):
        reasons = printable(totals.name_rows(table, np.arange(len(table))))
        raise SapwoodError(
            f"No usable row is left of the {len(table):,} in {part.rows.name}. {reasons} "
            "Mend the rows, or raise data.max_length if they are too long."
        )


def prepare_data(config: Config, *, allow_empty: bool = False, resumes: bool = False) -> Prepared:
    """`allow_empty` is for commands that look at the rows, and train nothing."""
    data = prepare(
        config.data,
        config.model,
        config.kind,
        config.train.seed,
        reserve=config.rollout.max_new_tokens,
        allow_empty=allow_empty,
        whole_chats=config.method is not None and config.method.is_classifier,
        latent=config.latent,
        judged=config,
        resumes=resumes,
    )
    shows_images = config.rollout.has_episodes or data.train.table.index["images"][data.train.units].any()
    if config.model.train_vision and not allow_empty and not shows_images:
        raise SapwoodError(
            "model.train_vision has nothing to learn from, because no training row shows the model an image. "
            "Remove it, or name the images' column with data.columns.images."
        )
    return data


def load_renderer(
    model: Model, data: DataSettings, *, whole_chats: bool = False, latent: LatentSettings | None = None
) -> Renderer:
    renderer = Renderer.load(
        model,
        template=data.template,
        options=data.template_options,
        system=data.system,
        allow_control_tokens=data.allow_control_tokens,
        whole_chats=whole_chats,
        budget=data.image_tokens,
        latent=latent,
    )
    given = {
        "image_tokens": data.image_tokens != ImageBudget(),
        "allow_image_urls": data.allow_image_urls,
        "image_root": any(each.image_root for each in (data, *data.train, *(data.eval or ()))),
    }
    if renderer.image_processor is None and (key := next(filter(given.get, given), None)):
        raise SapwoodError(f"data.{key} is for images, and the model takes none. Remove it, or use one of {SUPPORTED}.")
    return renderer
