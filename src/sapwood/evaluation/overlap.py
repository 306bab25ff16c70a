"""How far a completion's words agree with a reference answer's."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise

from sapwood.config.evaluation import Metric

_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
# Han and kana are written with no spaces, so each character counts as a word.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f]")


def overlap(completion: str, references: Sequence[str], metrics: Iterable[Metric]) -> dict[str, float]:
    """Each figure of `metrics`, against whichever reference gives it the most."""
    best: dict[str, float] = {}
    for metric in metrics:
        for reference in references:
            for name, value in OVERLAPS[metric](completion, reference).items():
                best[name] = max(value, best.get(name, 0.0))
    return best


def _split(text: str) -> list[str]:
    return _UNSPACED.sub(r" \g<0> ", text).split()


def _answer_words(text: str) -> list[str]:
    """As SQuAD compares answers: in lower case, with no punctuation and no English articles."""
    text = unicodedata.normalize("NFC", text).lower()
    bare = "".join(c for c in text if c not in string.punctuation and unicodedata.category(c)[0] != "P")
    # The right choice "A" must not become nothing, which an empty completion would match.
    return _split(_ARTICLES.sub(" ", bare)) or bare.split() or text.split()


def _rouge_words(text: str) -> list[str]:
    """Runs of letters, marks and digits in any script, in lower case and not stemmed."""
    text = unicodedata.normalize("NFC", text).lower()
    return _split("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text))


def _f_measure(shared: int, given: int, right: int) -> float:
    """The harmonic mean of precision, shared / given, and recall, shared / right."""
    return 2 * shared / (given + right) if shared else 0.0


def _bag_f_measure(given: Iterable[Hashable], right: Iterable[Hashable]) -> float:
    ours, theirs = Counter(given), Counter(right)
    return _f_measure((ours & theirs).total(), ours.total(), theirs.total())


def _longest_common_subsequence(given: Sequence[str], right: Sequence[str]) -> int:
    """Holds a row of the usual table in one integer, whose zero bits are the places where the row rises."""
    places: dict[str, int] = {}
    for index, word in enumerate(right):
        places[word] = places.get(word, 0) | 1 << index
    row = full = (1 << len(right)) - 1
    for word in given:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & full
    return len(right) - row.bit_count()


def _rouge(completion: str, reference: str) -> dict[str, float]:
    given, right = _rouge_words(completion), _rouge_words(reference)
    return {
        "rouge1": _bag_f_measure(given, right),
        "rouge2": _bag_f_measure(pairwise(given), pairwise(right)),
        "rougeL": _f_measure(_longest_common_subsequence(given, right), len(given), len(right)),
    }


OVERLAPS: dict[Metric, Callable[[str, str], dict[str, float]]] = {
    "exact_match": lambda completion, right: {"exact_match": float(_answer_words(completion) == _answer_words(right))},
    "f1": lambda completion, right: {"f1": _bag_f_measure(_answer_words(completion), _answer_words(right))},
    "rouge": _rouge,
}
