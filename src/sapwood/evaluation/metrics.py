"""`eval.metrics`: a completion against its row's reference, as words, as a class, as JSON or as tool calls."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from sapwood.config.evaluation import EvalSettings
from sapwood.data.templates import Renderer
from sapwood.data.templates.tool_calls import Response
from sapwood.data.wording import count, listed, printable
from sapwood.errors import SapwoodError, first_line
from sapwood.evaluation.classes import Classes, class_figures
from sapwood.evaluation.figures import Figures, once
from sapwood.evaluation.overlap import OVERLAPS, overlap
from sapwood.evaluation.questions import Question

logger = logging.getLogger(__name__)

_NOT_JSON = object()


class Metrics:
    """Made before any completion is generated, so that a missing reference or a faulty schema is found at once."""

    def __init__(self, settings: EvalSettings, questions: Sequence[Question], renderer: Renderer) -> None:
        names, column = settings.metrics, settings.column
        self._overlaps = [name for name in names if name in OVERLAPS]
        self._references: dict[int, list[str]] = {}
        self._classes: Classes | None = None
        self._values: dict[int, list[Hashable]] | None = None
        self._calls: dict[int, list[dict[str, Any]]] | None = None
        if self._overlaps or "classes" in names:
            self._references = _references(column, questions, renderer)
        if "classes" in names:
            self._classes = Classes(chain.from_iterable(self._references.values()))
        if "json" in names:
            self._values = _reference_values(column, questions, renderer)
        self._fits_schema = _schema_check(settings.json_schema) if settings.json_schema else None
        if "tool_calls" in names:
            self._calls = _reference_calls(column, questions)

    @property
    def reads_calls(self) -> bool:
        return self._calls is not None

    def __call__(self, question: Question, text: str, response: Response | None) -> tuple[Figures, dict[str, Any]]:
        """Of the text after any reasoning: its figures, and what they add to its line."""
        references = self._references.get(question.row, ())
        values: dict[str, float | None] = {**overlap(text, references, self._overlaps)}
        if self._values is not None:
            values |= self._as_json(text, self._values[question.row])
        if self._calls is not None and response and question.row in self._calls:
            values |= _as_calls(response, self._calls[question.row])
        figures = once(values)
        line: dict[str, Any] = {name: total for name, (total, _) in figures.items()}
        if self._classes and references:
            predicted, right = self._classes.of(text), list(map(self._classes.of, references))
            line |= {"class": predicted if predicted in right else right[0], "predicted": predicted}
            figures |= class_figures(line["class"], line["predicted"])
        return figures, line

    def _as_json(self, text: str, references: Sequence[Hashable]) -> dict[str, float | None]:
        is_valid = (value := _parsed(text)) is not _NOT_JSON
        return {
            "json_accuracy": is_valid and _comparable(value) in references if references else None,
            "valid_schema": is_valid and self._fits_schema(value) if self._fits_schema else None,
            "valid_json": is_valid,
        }


def _references(column: str | None, questions: Sequence[Question], renderer: Renderer) -> dict[int, list[str]]:
    references = {question.row: question.references(column, renderer) for question in questions}
    lacking = [question.example for question in questions if not references[question.row]]
    if len(lacking) == len(questions):
        where = f"in the column '{column}'" if column else "or a final completion"
        raise SapwoodError(
            printable(
                f"eval.metrics needs reference answers, and no row has one {where}. "
                f"The data has {listed(list(lacking[0].columns))}. Name the column with eval.column."
            )
        )
    if lacking:
        first = printable(lacking[0].origin)
        logger.warning(
            "eval.metrics leaves out %s with no reference answer, from %s.", count(len(lacking), "row"), first
        )
    return references


def _reference_values(
    column: str | None, questions: Sequence[Question], renderer: Renderer
) -> dict[int, list[Hashable]]:
    """JSON can be measured with no reference, unless a column of them is named."""
    parsed = ((q.row, map(_parsed, q.references(column, renderer, structured=True))) for q in questions)
    values = {row: [_comparable(value) for value in each if value is not _NOT_JSON] for row, each in parsed}
    lacking = [question.example for question in questions if not values[question.row]]
    if 0 < len(lacking) < len(questions):
        rows, first = count(len(lacking), "row"), printable(lacking[0].origin)
        logger.warning("json_accuracy leaves out %s with no reference that is JSON, from %s.", rows, first)
    elif lacking and column:
        has = listed(list(lacking[0].columns))
        raise SapwoodError(
            printable(f"No row has JSON in the column '{column}'. The data has {has}. Check eval.column.")
        )
    return values


def _parsed(text: str) -> Any:
    """Strictly, as the program that reads the model will: a code fence or NaN makes it invalid."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        _comparable(value := json.loads(text, parse_constant=refuse))
    except (ValueError, RecursionError):
        return _NOT_JSON
    return value


def _comparable(value: Any) -> Hashable:
    """Equal for equal JSON: the order of keys does not matter, and 1 is 1.0 but not true."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return "array", *map(_comparable, value)
    return isinstance(value, bool), value


def _schema_check(given: str | Mapping[str, Any]) -> Callable[[Any], bool]:
    from jsonschema import SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        schema = json.loads(Path(given).expanduser().read_bytes()) if isinstance(given, str) else dict(given)
        kind = validators.validator_for(schema if isinstance(schema, dict) else {})
        kind.check_schema(schema)
    except (OSError, ValueError, RecursionError, SchemaError) as error:
        raise SapwoodError(f"eval.json_schema is no JSON Schema: {first_line(error)}. Check it.") from None
    if not (isinstance(schema, dict) and schema.keys() & kind.VALIDATORS.keys()):
        raise SapwoodError(
            "eval.json_schema has no keyword such as type or properties, so any JSON would fit it. "
            "Give the schema itself, and not an example or a request that holds it."
        )
    validator = kind(schema, registry=Registry())  # with its own registry, it would fetch any address in a $ref

    def fits(value: Any) -> bool:
        try:
            return bool(validator.is_valid(value))
        except RecursionError:
            return False
        except Unresolvable as error:
            raise SapwoodError(f"eval.json_schema refers to {error.ref}, outside it. Copy that into $defs.") from None

    return fits


def _reference_calls(column: str | None, questions: Sequence[Question]) -> dict[int, list[dict[str, Any]]]:
    """A row that offers no tools asks for no decision, and is left out."""
    calls = {q.row: found for q in questions if q.example.tools and (found := q.calls(column)) is not None}
    if not any(calls.values()):
        where = f"in the column '{column}'" if column else "in an assistant turn"
        raise SapwoodError(
            f"eval.metrics=tool_calls needs rows that have 'tools', and a call of one {where}. "
            "Add such rows, or name the column of right calls with eval.column."
        )
    if lacking := len(questions) - len(calls):
        logger.warning("eval.metrics=tool_calls leaves out %s with no tools or no answer.", count(lacking, "row"))
    return calls


def _as_calls(response: Response, references: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """Calls in one turn are parallel, so their order does not matter."""
    is_sound, has_tried = not response.malformed, bool(response.calls or response.malformed)
    validity = {"valid_calls": is_sound if has_tried else None}
    if not references:
        return {"no_call_accuracy": not has_tried, **validity}
    given = [(call.name, _comparable(call.arguments)) for call in response.calls]
    right = [(call["function"]["name"], _comparable(call["function"]["arguments"])) for call in references]
    return {
        "tool_call_accuracy": is_sound and Counter(given) == Counter(right),
        "tool_name_accuracy": is_sound and sorted(name for name, _ in given) == sorted(name for name, _ in right),
        **validity,
    }
