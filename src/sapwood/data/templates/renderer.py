"""The one renderer that serves every method: what it finds out about a tokenizer and its chat template."""

import copy
import datetime
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from sapwood.config.data import ImageBudget
from sapwood.config.latent import LatentSettings
from sapwood.data.formats.images import MARKER
from sapwood.data.marks import IMAGES
from sapwood.data.records import Kind, Record, RowError, Tokens
from sapwood.data.templates import probes
from sapwood.data.templates.assembly import Assembler, Prompt
from sapwood.data.templates.branches import Ids
from sapwood.data.templates.chats import ChatLayout
from sapwood.data.templates.choice import choose_source, mark_turn_tokens, pin_date
from sapwood.data.templates.controls import any_of
from sapwood.data.templates.dialect import Dialect, find_dialect
from sapwood.data.templates.drafts import Drafter
from sapwood.data.templates.encoder import Encoder, reset
from sapwood.data.templates.endings import find_endings
from sapwood.data.templates.images import as_parts
from sapwood.data.templates.latents import LatentLayout
from sapwood.data.templates.limits import Rendered, Truncation
from sapwood.data.templates.modes import Modes
from sapwood.data.templates.reasoning import find_tags
from sapwood.data.templates.system import NOT_A_CHAT, split_system, system_preamble, with_system
from sapwood.data.templates.template import Template, clock_preamble, defaults_preamble, unread_option
from sapwood.data.templates.vocabulary import Vocabulary
from sapwood.data.vision.budgets import budget_for, record_budget
from sapwood.data.vision.processor import SUPPORTED, ImageProcessor
from sapwood.errors import SapwoodError
from sapwood.hub.parts import declared_stop_ids, load_config, load_tokenizer, processor_template, vocabulary_size
from sapwood.hub.source import Model, resolve
from sapwood.runtime.hashing import digest
from sapwood.trees.visibility import MARKUP, SLOT_TOKEN

_CONTEXT_NAMES = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "context_length",
    "model_max_length",
    "n_ctx",
)


class Renderer:
    """Turns records into trees. It needs a tokenizer and no weights, and can be sent to a worker process."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        template: str | None = None,
        options: Mapping[str, Any] | None = None,
        system: str | None = None,
        allow_control_tokens: bool = False,
        whole_chats: bool = False,
        image_processor: ImageProcessor | None = None,
        budget: ImageBudget | None = None,
        latent: LatentSettings | None = None,
        context_length: int | None = None,
        vocabulary_size: int | None = None,
        stop_ids: Sequence[int] = (),
    ) -> None:
        """The last three arguments are what the model's config declares. `tokenizer` is left unchanged."""
        self.tokenizer = copy.copy(tokenizer)
        self.image_processor, given = image_processor, budget or ImageBudget()
        self.context_length = context_length
        self.vocabulary_size = vocabulary_size or len(tokenizer)
        vocabulary = Vocabulary.of(tokenizer, stop_ids)
        self.latent = LatentLayout.of(latent, given, vocabulary.added) if latent else None
        self._budget = self.latent.budget if self.latent else budget_for(tokenizer, given)
        source, chat_warnings = choose_source(template, tokenizer, vocabulary)
        saved, source = split_system(source)
        saved = saved or split_system(str(tokenizer.chat_template))[0]  # it outlasts a change of template
        self.system = (saved if system is None else system) or None
        """What opens each chat that has no system message. By default it is what the model was trained with."""
        self.has_chat_template = template is not None or bool(tokenizer.chat_template)
        """False for a base model that is given the default template."""
        options, day = pin_date(options or {}, source)
        if fault := unread_option(options, source):
            raise SapwoodError(f"data.template_options: {fault}")
        self.today: datetime.date | None = day
        """The date that the template prints, if it prints one. The template option `today` sets it."""

        stock = Template(self.tokenizer, source, options, image_processor.placeholder if image_processor else None)
        if day:
            stock = stock.preceded_by(clock_preamble(source, day))
        dialect = find_dialect(stock)
        patched = stock.preceded_by(dialect.preamble)
        defaults = system_preamble(self.system) + defaults_preamble(options)
        self.tokenizer.chat_template = defaults + dialect.preamble + source
        for_system = Dialect(dialect.needed([{"role": "system", "content": ""}], None) if self.system else ())
        self._bare_template = defaults + for_system.preamble + source

        self.reasoning_tags = find_tags(patched)
        """What the template writes before and after reasoning."""

        endings = find_endings(patched, vocabulary.special, vocabulary.declared, vocabulary.eos)
        ends = (endings.answer.token, endings.call.token)
        self.end_ids: tuple[int, ...] = tuple(dict.fromkeys(vocabulary.added[token] for token in ends))
        """The tokens that a trained turn ends in."""
        eos_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys([*stop_ids, *eos_ids, *self.end_ids]))
        if not endings.answer.written and endings.answer.past is None:
            chat_warnings.append(
                f"The chat template ends an answer with no special token that this model knows, so {vocabulary.eos} "
                "is added to each."
            )

        delimiters = vocabulary.between_turns(patched)
        controls = set() if allow_control_tokens else vocabulary.controls(delimiters)
        controls |= set(
            image_processor.controls if image_processor else ()
        )  # the model could not run one that has no image
        if vocabulary.added.keys() >= set(MARKUP):
            controls = controls - set(MARKUP) | {SLOT_TOKEN}
        if spelled := any_of(controls).search(self.system or ""):  # the saved template could not keep it as text
            raise SapwoodError(
                f"data.system spells the control token {spelled[0]}. Remove it, or set data.allow_control_tokens=true "
                "if it means the token itself."
            )
        # What opens an assistant's turn. Where it cannot be told apart, it counts as part of a latent row's prompt.
        marker = patched.attempt([probes.ASKS], prompt=True).removeprefix(patched.attempt([probes.ASKS]))
        encoder = Encoder(tokenizer.backend_tokenizer, delimiters, controls)
        chats = ChatLayout(Modes(stock, dialect, endings, {*vocabulary.declared, *ends}), dialect, whole_chats)
        stops = tuple({*vocabulary.declared, *ends} - controls)
        drafter = Drafter(chats, chat_warnings, encoder, any_of(controls), stops, image_processor, self.latent)
        self._assemble = Assembler(
            drafter,
            self.tokenizer,
            self.vocabulary_size,
            replace(vocabulary.frame, stops=self.stop_ids),
            marker,
            image_processor,
            self._budget,
            self.latent,
        )

    @classmethod
    def load(
        cls,
        model: Model,
        *,
        template: str | None = None,
        options: Mapping[str, Any] | None = None,
        system: str | None = None,
        allow_control_tokens: bool = False,
        whole_chats: bool = False,
        budget: ImageBudget | None = None,
        latent: LatentSettings | None = None,
    ) -> "Renderer":
        config, tokenizer = load_config(model), load_tokenizer(model)
        image_processor = ImageProcessor(resolve(model), config, tokenizer) if ImageProcessor.supports(config) else None
        if image_processor:
            tokenizer.chat_template = processor_template(model) or tokenizer.chat_template
        if not isinstance(model, str) and model.special_tokens:
            mark_turn_tokens(tokenizer, model.special_tokens, template)
        return cls(
            tokenizer,
            template=template,
            options=options,
            system=system,
            allow_control_tokens=allow_control_tokens,
            whole_chats=whole_chats,
            image_processor=image_processor,
            budget=budget,
            latent=latent,
            context_length=_declared(config, _CONTEXT_NAMES),
            vocabulary_size=vocabulary_size(model, config, tokenizer),
            stop_ids=declared_stop_ids(model, config),
        )

    def tokenizer_to_save(self, used: Collection[str]) -> PreTrainedTokenizerBase:
        """The tokenizer for a model whose rows `used` these. It gains no template and no fallback that they did not."""
        tokenizer = copy.copy(self.tokenizer)
        if "images" in used:
            record_budget(tokenizer, self._budget)
        if "fallbacks" not in used:
            tokenizer.chat_template = self._bare_template
        if "template" not in used and not (self.has_chat_template or self.system):
            tokenizer.chat_template = None
        return tokenizer

    def check_takes_images(self, where: str, otherwise: str) -> None:
        if self.image_processor is None:
            raise SapwoodError(
                f"{where} has an image, and the model takes none. "
                f"Use one of the families that Sapwood can show images ({SUPPORTED}), or {otherwise}."
            )

    def prompt_of(self, record: Record) -> str | list[Any]:
        """The prompt as rewards and logs have it. With images, every message has content parts, as in TRL."""
        if isinstance(prompt := record.prompt, Tokens):
            return str(self.tokenizer.decode(list(prompt.ids)))
        if not record.images:
            return prompt
        if isinstance(prompt, str):
            return IMAGES.sub(MARKER, prompt)
        return [{**message, "content": as_parts(message["content"])} for message in prompt]

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever this code might render a row differently. No path or model name is part of it."""
        reset(self.tokenizer.backend_tokenizer)
        drafter = self._assemble.drafter
        settings = (
            sorted(self.tokenizer.special_tokens_map.items()),
            self.today,
            self.stop_ids,
            self.vocabulary_size,
            self._assemble.frame,
            drafter.controls.pattern,
            drafter.chat_warnings,
            drafter.chats.whole,
            self.image_processor and (self.image_processor.fingerprint, self._budget),
            self.latent,
        )
        return digest(
            transformers.__version__,
            self.tokenizer.backend_tokenizer.to_str(),
            self.tokenizer.chat_template,
            repr(settings),
        )

    def render(
        self, records: Sequence[Record], kind: Kind, *, max_length: int, truncation: Truncation
    ) -> list[Rendered | RowError]:
        """One result for each record, in order. A row's fault is returned, so that the others go on."""
        records = [with_system(record, self.system) for record in records]
        results = self._assemble(records, kind, max_length=max_length, truncation=truncation)
        return [
            replace(result, warnings=(*result.warnings, NOT_A_CHAT))
            if self.system and isinstance(result, Rendered) and not isinstance(record.prompt, list)
            else result
            for record, result in zip(records, results, strict=True)
        ]

    def prompt(self, record: Record, known: Mapping[str, Ids]) -> Prompt:
        """A chat as a prompt of any length. Where it opens with a text in `known`, it opens with that text's ids."""
        return self._assemble.prompt(with_system(record, self.system), known)


def _declared(config: PreTrainedConfig, names: Sequence[str]) -> int | None:
    values = (getattr(source, name, None) for source in (config.get_text_config(), config) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
