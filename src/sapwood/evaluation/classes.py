"""A model as a classifier: which class a completion names, and precision and recall over the rows."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from sapwood.errors import SapwoodError
from sapwood.evaluation.figures import Figures, mean_of_figures

MOST_CLASSES = 200
NO_CLASS = ""  # what a completion predicts when it names none
PER_CLASS = ("precision/", "recall/", "f1/")

Confusion = dict[str, dict[str, int]]
"""For each true class, how often each class was predicted."""


def _bare(text: str) -> str:
    """Signs stay, which set -1 apart from 1 and C++ from C."""
    return " ".join(text.split()).strip("\"'`*").removesuffix(".").strip("\"'`*").casefold() or text.strip()


class Classes:
    """Those that the references hold. Spellings that differ only in case or spacing are one class."""

    def __init__(self, references: Iterable[str]) -> None:
        self._names = {_bare(name): name for name in sorted(set(references), reverse=True)}
        if len(self._names) > MOST_CLASSES:
            raise SapwoodError(
                f"eval.metrics=classes finds {len(self._names):,} different references, over the limit of "
                f"{MOST_CLASSES}. Name the column of classes with eval.column, or use eval.metrics=exact_match."
            )
        # The longest first, so that "not spam" is not read as "spam". The class A is no article.
        names = sorted(self._names.values(), key=len, reverse=True)
        words = (f"(?-i:{re.escape(name)})" if len(name) == 1 else re.escape(name) for name in names)
        self._mention = re.compile(rf"(?<![\w-])(?:{'|'.join(words)})(?![\w+#-]|\.\d)", re.IGNORECASE)

    def of(self, text: str) -> str:
        """The class that the text is, or else the only one that it mentions."""
        if (whole := _bare(text)) in self._names:
            return self._names[whole]
        named = {self._names.get(_bare(found), NO_CLASS) for found in self._mention.findall(text)}
        return named.pop() if len(named) == 1 else NO_CLASS


def class_figures(true: str, predicted: str) -> Figures:
    hit = float(true == predicted)
    figures = {"class_accuracy": (hit, 1.0), "no_class": (float(predicted == NO_CLASS), 1.0)}
    figures |= {f"recall/{true}": (hit, 1.0), f"f1/{true}": (2 * hit, 1 + hit)}
    if predicted != NO_CLASS:
        figures |= {f"precision/{predicted}": (hit, 1.0), f"f1/{predicted}": (2 * hit, 1 + hit)}
    return figures


def with_macro_means(rows: Sequence[Figures]) -> list[Figures]:
    """Adds means over the classes, each of which weighs the same. One that is never predicted has a precision of 0."""
    measured = [row for row in rows if "class_accuracy" in row]
    classes = {name.removeprefix("recall/") for row in measured for name in row if name.startswith("recall/")}
    if not classes:
        return list(rows)
    names = {f"macro_{kind[:-1]}": [kind + name for name in sorted(classes)] for kind in PER_CLASS}
    columns = {macro: iter(mean_of_figures(measured, each)) for macro, each in names.items()}
    return [
        row | {macro: (next(column), 1.0) for macro, column in columns.items() if "class_accuracy" in row}
        for row in rows
    ]


def without_classes(figures: Figures) -> Figures:
    return {name: value for name, value in figures.items() if not name.startswith(PER_CLASS)}


def confusion_of(pairs: Iterable[tuple[str, str]]) -> Confusion:
    """Of true and predicted classes."""
    confusion: Confusion = {}
    for (true, predicted), rows in sorted(Counter(pairs).items()):
        confusion.setdefault(true, {})[predicted] = rows
    return confusion
