"""Turns what a row holds into what a method takes."""

from dataclasses import replace

from sapwood.data.formats import monet
from sapwood.data.formats.messages import last_answer
from sapwood.data.formats.recognise import ParsedRow
from sapwood.data.formats.scores import choose
from sapwood.data.records import Kind, LeftOut, Record, RowError, Tokens

WORDS: dict[Kind, str] = {
    "supervised": "chats or texts to imitate",
    "pairs": "preference pairs (chosen and rejected)",
    "labelled": "completions labelled good or bad",
    "prompts": "prompts with no completion",
    "scored": "completions with scores",
    "latent": "chats with auxiliary images and observations",
}
_METHODS: dict[Kind, str] = {
    "supervised": "sft, or with a reward grpo",
    "pairs": "dpo, simpo, orpo, kto, reward or sft",
    "labelled": "kto or sft",
    "prompts": "distill with method.on_policy=1, or with a reward grpo, rloo or ppo",
    "scored": "sft, dpo, kto, opmd or pairwise_opmd",
    "latent": "latent_sft, sft, or with a reward vlpo",
}
NOTES: dict[tuple[Kind, Kind], str] = {
    ("pairs", "supervised"): "Only the chosen side of each pair is trained.",
    ("pairs", "labelled"): "Each pair gives one good completion and one bad one.",
    ("pairs", "scored"): "The chosen completion scores 1, and the rejected one 0.",
    ("labelled", "supervised"): "Only the rows labelled good are trained.",
    ("labelled", "scored"): "A good completion scores 1, and a bad one 0.",
    ("scored", "supervised"): "Only a row's best completion is trained, if it scores above data.score_threshold.",
    ("scored", "pairs"): "A row's best completion is chosen, and its worst rejected.",
    ("scored", "labelled"): "A completion is good if it scores above data.score_threshold, and otherwise bad.",
    ("latent", "supervised"): (
        "The loss is that of the answers' words alone, without their auxiliary images or latents. "
        "Those have a part in it only when training with method=latent_sft."
    ),
}


def note_on(parsed: ParsedRow, wanted: Kind) -> str | None:
    """What the user is told of how such a row is converted."""
    return NOTES.get((parsed.kind, wanted)) if parsed.kind != "scored" or is_chosen_from(parsed, wanted) else None


def is_chosen_from(parsed: ParsedRow, wanted: Kind) -> bool:
    """A lone score beside an answer to imitate may mean anything, so it decides nothing unless a threshold is set."""
    if parsed.kind != "scored" or wanted not in ("supervised", "pairs", "labelled"):
        return False
    return wanted != "supervised" or parsed.is_group or parsed.threshold is not None


def mismatch(found: Kind, wanted: Kind) -> str | None:
    """Why rows of one kind cannot serve as another; None if they can."""
    if found == wanted or wanted == "prompts" or (found, wanted) in (*NOTES, ("supervised", "latent")):
        return None
    return (
        f"it holds {WORDS[found]}, but the method needs {WORDS[wanted]}. "
        f"For these rows use {_METHODS[found]}; if a column was missed, name it in data.columns."
    )


def convert(parsed: ParsedRow, wanted: Kind, require_observation: bool = True) -> Record | LeftOut:
    if problem := mismatch(parsed.kind, wanted):
        raise RowError(problem)
    record = _as_kind(parsed, wanted, require_observation)
    if isinstance(record, Record) and (parsed.is_monet or wanted == "latent"):
        return monet.with_questions_placed(record)
    return record


def _as_kind(parsed: ParsedRow, wanted: Kind, require_observation: bool) -> Record | LeftOut:
    record = parsed.record
    if wanted == "prompts":
        return _prompt_alone(record)
    if wanted == "latent":
        return monet.cleaned(record, require_observation)
    if is_chosen_from(parsed, wanted):
        return _by_score(parsed, wanted)
    if wanted == "supervised":
        return _to_imitate(parsed)
    if parsed.kind == "pairs":
        return record if wanted == "pairs" else replace(record, labels=(1.0, 0.0))
    if not record.labels:
        return LeftOut("no completion has a score")
    return _split_last_answer(record)


def _by_score(parsed: ParsedRow, wanted: Kind) -> Record | LeftOut:
    if wanted == "pairs" and not parsed.is_group:
        raise RowError(
            "it holds one scored completion, and a pair is made of a row's best and worst. Put a prompt's "
            "completions in one row, as 'completions' and 'scores', or use kto or opmd."
        )
    if not parsed.record.labels:
        return LeftOut("no completion has a score")
    return choose(_split_last_answer(parsed.record), wanted, parsed.threshold)


def _to_imitate(parsed: ParsedRow) -> Record | LeftOut:
    record = parsed.record
    if parsed.kind == "supervised":
        return record
    if parsed.kind == "latent":
        return monet.without_markup(record)
    if parsed.kind == "labelled":
        return _split_last_answer(replace(record, labels=())) if record.labels[0] else LeftOut("it is labelled bad")
    if not record.completions:
        return LeftOut("no completion has a score")
    return replace(record, completions=record.completions[:1], labels=(), unfinished=record.unfinished[:1])


def _split_last_answer(record: Record) -> Record:
    """A label on a whole chat judges its last answer, so the turns before that are the prompt."""
    if record.prompt or not record.completions or not isinstance(chat := record.completions[0], list):
        return record
    start = last_answer(chat)
    return replace(record, prompt=chat[:start], completions=(chat[start:],))


def _prompt_alone(record: Record) -> Record:
    prompt = _split_last_answer(record).prompt
    is_answered = isinstance(prompt, list) and not record.completions and prompt and prompt[-1]["role"] == "assistant"
    if isinstance(prompt, list) and is_answered and not record.is_prefilled:
        prompt = prompt[:-1]
    if not (prompt.ids if isinstance(prompt, Tokens) else prompt):
        raise RowError(
            "it has no prompt for the model to answer. Name one with data.columns.question=NAME or "
            "data.prompt_template; to train on plain text, use sft."
        )
    return replace(record, prompt=prompt, completions=(), labels=(), unfinished=())
