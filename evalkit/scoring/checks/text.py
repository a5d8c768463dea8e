"""The checks on what an agent wrote. Those that forbid text read all that it said, and the others its final replies."""

import json
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import msgspec

from evalkit.records.base import as_json
from evalkit.records.case import Asserts
from evalkit.records.errors import InputError
from evalkit.records.score import Miss
from evalkit.records.trace import Trace
from evalkit.scoring.checks.check import (
    CannotCheck,
    Check,
    difference,
    escape_invisible,
    look_alikes,
    normalized,
    quote,
    recorded,
)
from evalkit.store.patterns import search

# Given what is sought and a text, a finder gives the part of the text that matches, or None.
Finder = Callable[[str, str], str | None]

_CODE_FENCE = re.compile(r"\s*```\w*\r?\n(.*)```\s*", re.DOTALL)
_JSON_ESCAPES = re.compile(r'(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+')
_VALIDATING = ContextVar("validating", default=False)


def text_checks(asserts: Asserts, *, over_turns: bool) -> Iterator[Check]:
    """With `over_turns`, the final reply of any turn may hold the text that is asked for."""
    wanted = _in_any_turn if over_turns else partial
    for pattern in asserts.must_match:
        yield Check(
            "must_match", f"text matching /{escape_invisible(pattern)}/", wanted(partial(_absent, search, pattern))
        )
    for pattern in asserts.must_not_match:
        yield Check(
            "must_not_match", f"no text matching /{escape_invisible(pattern)}/", partial(_present, search, pattern)
        )
    for part in asserts.contains:
        yield Check("contains", f"an answer containing {quote(part)}", wanted(partial(_lacks, part)))
    for part in asserts.not_contains:
        yield Check("not_contains", f"no text containing {quote(part)}", partial(_present, _find_literal, part))
    if (equals := asserts.equals) is not None:
        differs = partial(_differs, equals) if isinstance(equals, str) else partial(_other_structure, equals)
        yield Check("equals", f"the answer {quote(equals)}", differs)
    if asserts.json_schema is not None:
        yield Check("json_schema", "JSON that fits the schema", partial(_misfit, _validator(asserts.json_schema)))


def is_code_path(name: str) -> bool:
    """Whether an entry of `must_call` or `must_not_call` is also looked for in the text that the agent wrote."""
    return "/" in name


def uses_code(path: str, trace: Trace) -> Miss | None:
    return _present(_find_literal, path, trace)


def lacks_code(path: str, trace: Trace) -> Miss | None:
    return _absent(_find_literal, path, trace)


def _in_any_turn(find_miss: Callable[[Trace], Miss | None]) -> Callable[[Trace], Miss | None]:
    def in_no_turn(trace: Trace) -> Miss | None:
        turns = trace.turns
        if any(turn.output is not None and not find_miss(turn) for turn in turns):
            return None
        # A reply that was not read may have had it, so that raises.
        last = [find_miss(turn) for turn in turns if turn.missing("reply") or turn is turns[-1]][-1]
        return Miss(actual=f"no reply had it; in the last turn, {last.actual}") if last and len(turns) > 1 else last

    return in_no_turn


def _find_literal(part: str, text: str) -> str | None:
    return part if normalized(part) in normalized(text) else None


def _found_in(find: Finder, sought: str, text: str) -> str | None:
    """A structured answer is also read with its JSON escapes undone, as its reader will see it."""
    found = find(sought, text)
    if found is None and "\\" in text and text.lstrip().startswith(("{", "[", "```")):
        return find(sought, _JSON_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text))
    return found


def _present(find: Finder, sought: str, trace: Trace) -> Miss | None:
    for text in reversed(trace.said):
        if (found := _found_in(find, sought, text)) is not None:
            where = "the answer" if text == trace.output else "an earlier message"
            return Miss(actual=f"{where} has {quote(found)}")
    for path, text in _files(trace):
        if (found := find(sought, text)) is not None:
            return Miss(actual=f"it wrote {quote(found)} to {path}")
    why_missing = trace.missing("reply")
    recorded(None if why_missing else trace.output, "all that the agent said", why_missing)
    return None


def _absent(find: Finder, sought: str, trace: Trace) -> Miss | None:
    if trace.output is not None and _found_in(find, sought, trace.output) is not None:
        return None
    if any(find(sought, text) is not None for _, text in _files(trace)):
        return None
    files = f", and {', '.join(trace.files)} had none" if trace.files else ""
    return Miss(actual=f"{_answer_without(find, sought, trace)}{files}")


def _lacks(part: str, trace: Trace) -> Miss | None:
    is_there = _found_in(_find_literal, part, _answer(trace))
    return None if is_there else Miss(actual=_answer_without(_find_literal, part, trace))


def _answer_without(find: Finder, sought: str, trace: Trace) -> str:
    answer = _answer(trace)
    try:
        remark = look_alikes(normalized(sought), normalized(answer), find)
    except InputError:  # with its look-alikes replaced, a pattern may no longer be valid
        remark = ""
    return f"the answer was {quote(answer)}{remark}"


def _differs(expected: str, trace: Trace) -> Miss | None:
    expected, answer = normalized(expected.strip()), normalized(_answer(trace).strip())
    return None if answer == expected else Miss(actual=f"it was {quote(trace.output)}{look_alikes(expected, answer)}")


def _other_structure(expected: object, trace: Trace) -> Miss | None:
    value = _structure(trace)
    if isinstance(value, Miss):
        return value
    found = difference(normalized(expected), value, subset=False, path="answer")
    return Miss(actual=f"it had {found}") if found else None


def _structure(trace: Trace) -> Any:
    """The answer as a JSON value, or the miss if it is none."""
    answer = _answer(trace)
    fenced = _CODE_FENCE.fullmatch(answer)
    try:
        return normalized(msgspec.json.decode(fenced[1] if fenced else answer))  # `json` would accept NaN
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Miss(actual=f"the answer is not JSON: {quote(answer)}")


def _answer(trace: Trace) -> str:
    return recorded(trace.output, "the answer", trace.missing("reply") if trace.output is None else None)


def _files(trace: Trace) -> Iterator[tuple[str, str]]:
    for path, lines in (trace.files or {}).items():
        yield path, lines if isinstance(lines, str) else "\n".join(lines)


def _misfit(validator: Any, trace: Trace) -> Miss | None:
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    value = _structure(trace)
    if isinstance(value, Miss):
        return value
    token = _VALIDATING.set(True)
    try:
        error = best_match(validator.iter_errors(value))
    except Unresolvable as unresolved:
        raise CannotCheck(f"the schema refers to {unresolved.ref}, which is not in it; put it under $defs") from None
    except RecursionError:
        raise CannotCheck("the schema refers to itself without end, or the answer is nested too deeply") from None
    finally:
        _VALIDATING.reset(token)
    if error is None:
        return None
    wanted, found = (as_json(each) for each in (error.validator_value, error.instance))
    remark = look_alikes(wanted, found, str.__contains__) if error.validator in ("const", "enum") else ""
    return Miss(actual=f"at {error.json_path}: {quote(error.message)}{remark}")


def _validator(schema: dict[str, Any]) -> Any:
    import jsonschema
    import referencing

    draft = _extended(jsonschema.validators.validator_for(schema))
    # `$schema` would bring back the stock class at each `$ref`, and the stock registry fetches remote references.
    own = {key: value for key, value in normalized(schema).items() if key != "$schema"}
    return draft(own, registry=referencing.Registry())


@cache
def _extended(draft: Any) -> Any:
    """A draft's validator class, with our time limit on patterns and exact arithmetic. Such a class is never freed."""
    import jsonschema
    from jsonschema import _keywords, _legacy_keywords, _utils

    def multiple_of(validator: Any, factor: float, value: Any, _schema: object) -> Iterator[Exception]:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(factor)):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {factor}")

    # Four keywords call `re.search`, some through helpers that `extend` cannot replace.
    for module in (_keywords, _legacy_keywords, _utils):
        vars(module)["re"] = SimpleNamespace(**vars(re) | {"search": _search_for_schema})
    return jsonschema.validators.extend(draft, {"multipleOf": multiple_of})


def _search_for_schema(pattern: str, text: str) -> object:
    """Others who use jsonschema in this process get the stock behaviour."""
    return search(pattern, text, by_line=False) is not None if _VALIDATING.get() else re.search(pattern, text)
