"""Turns what a row holds into what a method takes."""

from dataclasses import replace

from sapwood.data.records import Kind, LeftOut, Record, RowError, Tokens
from sapwood.data.shapes import monet
from sapwood.data.shapes.messages import last_answer
from sapwood.data.shapes.recognise import Shaped

WORDS: dict[Kind, str] = {
    "supervised": "chats or texts to imitate",
    "pairs": "preference pairs (chosen and rejected)",
    "labelled": "replies labelled good or bad",
    "prompts": "prompts with no reply",
    "scored": "replies with scores",
    "latent": "chats with auxiliary images and observations",
}
_METHODS: dict[Kind, str] = {
    "supervised": "sft, or with a reward grpo",
    "pairs": "dpo, simpo, orpo, kto, reward or sft",
    "labelled": "kto or sft",
    "prompts": "grpo, rloo or ppo, with a reward",
    "scored": "opmd or pairwise_opmd",
    "latent": "latent_sft, sft, or with a reward vlpo",
}
NOTES: dict[tuple[Kind, Kind], str] = {
    ("pairs", "supervised"): "Only the chosen side of each pair is trained.",
    ("pairs", "labelled"): "Each pair gives one good reply and one bad one.",
    ("pairs", "scored"): "The chosen reply scores 1, and the rejected one 0.",
    ("labelled", "supervised"): "Only the rows labelled good are trained.",
    ("labelled", "scored"): "A good reply scores 1, and a bad one 0.",
    (
        "scored",
        "supervised",
    ): "Every reply is trained, whatever its score. To choose among them, use data.filter.",
    ("latent", "supervised"): (
        "The loss is that of the answers' words alone, without their auxiliary images or latents. "
        "Those have a part in it only when training with method=latent_sft."
    ),
}


def mismatch(found: Kind, wanted: Kind) -> str | None:
    """Why rows of one kind cannot serve as another; None if they can."""
    if found == wanted or wanted == "prompts" or (found, wanted) in (*NOTES, ("supervised", "latent")):
        return None
    return (
        f"it holds {WORDS[found]}, but the method needs {WORDS[wanted]}. "
        f"For these rows use {_METHODS[found]}; if a column was missed, name it in data.columns."
    )


def convert(shaped: Shaped, wanted: Kind, require_observation: bool = True) -> Record | LeftOut:
    if problem := mismatch(shaped.kind, wanted):
        raise RowError(problem)
    record = _as_kind(shaped, wanted, require_observation)
    if isinstance(record, Record) and (shaped.is_monet or wanted == "latent"):
        return monet.with_questions_placed(record)
    return record


def _as_kind(shaped: Shaped, wanted: Kind, require_observation: bool) -> Record | LeftOut:
    record = shaped.record
    if wanted == "prompts":
        return _prompt_alone(record)
    if wanted == "latent":
        return monet.cleaned(record, require_observation)
    if wanted == "supervised":
        return _to_imitate(shaped)
    if shaped.kind == "pairs":
        return record if wanted == "pairs" else replace(record, labels=(1.0, 0.0))
    if not record.labels:
        return LeftOut("no reply has a score")
    return _split_last_answer(record)


def _to_imitate(shaped: Shaped) -> Record | LeftOut:
    record = shaped.record
    if shaped.kind == "supervised":
        return record
    if shaped.kind == "latent":
        return monet.without_markup(record)
    if shaped.kind == "labelled":
        return _split_last_answer(replace(record, labels=())) if record.labels[0] else LeftOut("it is labelled bad")
    if shaped.kind == "scored" and len(record.replies) != 1:
        raise RowError(
            f"it holds {len(record.replies)} scored replies, but the method needs one. "
            f"Use {_METHODS['scored']}, or pick a reply with data.transform."
        )
    return replace(record, replies=record.replies[:1], labels=())


def _split_last_answer(record: Record) -> Record:
    """A label on a whole chat judges its last answer, so the turns before that are the prompt."""
    if record.prompt or not record.replies or not isinstance(chat := record.replies[0], list):
        return record
    start = last_answer(chat)
    return replace(record, prompt=chat[:start], replies=(chat[start:],))


def _prompt_alone(record: Record) -> Record:
    prompt = _split_last_answer(record).prompt
    if isinstance(prompt, list) and not record.replies and prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    if not (prompt.ids if isinstance(prompt, Tokens) else prompt):
        raise RowError(
            "it has no prompt for the model to answer. Name one with data.columns.question=NAME or "
            "data.prompt_template; to train on plain text, use sft."
        )
    return replace(record, prompt=prompt, replies=(), labels=())
