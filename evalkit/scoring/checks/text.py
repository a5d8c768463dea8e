"""Checks on what the agent wrote."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from evalkit.records.case import Asserts
from evalkit.records.trace import Trace
from evalkit.scoring.checks.check import CannotCheck, Check, Fault, quote, recorded
from evalkit.store.patterns import search

Finder = Callable[[str], str | None]

_CODE_FENCE = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)


def text_checks(asserts: Asserts) -> Iterator[Check]:
    for pattern in asserts.must_match:
        yield Check("must_match", f"text matching /{pattern}/", partial(_absent, partial(_match, pattern)))
    for pattern in asserts.must_not_match:
        yield Check("must_not_match", f"no text matching /{pattern}/", partial(_present, partial(_match, pattern)))
    for path in filter(is_code_path, asserts.must_call):
        yield Check("must_call", f"code that uses {path}", partial(_absent, partial(_literal, path)))
    for path in filter(is_code_path, asserts.must_not_call):
        yield Check("must_not_call", f"no code that uses {path}", partial(_present, partial(_literal, path)))
    for part in asserts.contains:
        yield Check("contains", f"an answer containing {quote(part)}", partial(_lacks, part))
    if asserts.equals is not None:
        yield Check("equals", f"the answer {quote(asserts.equals)}", partial(_differs, asserts.equals))
    if asserts.json_schema is not None:
        yield Check("json_schema", "JSON that fits the schema", partial(_misfit, asserts.json_schema))


def is_code_path(name: str) -> bool:
    return "/" in name


def _match(pattern: str, text: str) -> str | None:
    match = search(pattern, text)
    return match[0] if match else None


def _literal(path: str, text: str) -> str | None:
    return path if path in text else None


def _present(find: Finder, trace: Trace) -> Fault | None:
    if trace.output is not None and (found := find(trace.output)) is not None:
        return Fault(f"the answer has {quote(found)}")
    for path, lines in (trace.files or {}).items():
        if (found := find(lines if isinstance(lines, str) else "\n".join(lines))) is not None:
            return Fault(f"it wrote {quote(found)} to {path}")
    _answer(trace)
    return None


def _absent(find: Finder, trace: Trace) -> Fault | None:
    if (trace.output is not None and find(trace.output) is not None) or _present(find, trace):
        return None
    files = f", and {', '.join(trace.files)} had none" if trace.files else ""
    return Fault(f"the answer was {quote(trace.output)}{files}")


def _lacks(part: str, trace: Trace) -> Fault | None:
    return None if part in _answer(trace) else Fault(f"the answer was {quote(trace.output)}")


def _differs(expected: str, trace: Trace) -> Fault | None:
    return None if _answer(trace).strip() == expected.strip() else Fault(f"it was {quote(trace.output)}")


def _misfit(schema: dict[str, Any], trace: Trace) -> Fault | None:
    import jsonschema
    import referencing.exceptions

    fenced = _CODE_FENCE.fullmatch(_answer(trace))
    try:
        value = json.loads(fenced[1] if fenced else _answer(trace))
    except (ValueError, RecursionError):
        return Fault(f"the answer is not JSON: {quote(trace.output)}")
    draft = jsonschema.validators.validator_for(schema)
    # The stock keyword has no time limit, and the stock registry fetches remote references.
    validator = jsonschema.validators.extend(draft, {"pattern": _timed_pattern})(
        schema, registry=referencing.Registry()
    )
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    except referencing.exceptions.Unresolvable as unresolved:
        raise CannotCheck(f"the schema refers to {unresolved.ref}, which is not in it; put it under $defs") from None
    return None if error is None else Fault(f"at {error.json_path}: {quote(error.message)}")


def _timed_pattern(_validator: object, pattern: str, value: Any, _schema: object) -> Iterator[Any]:
    import jsonschema

    if isinstance(value, str) and not search(pattern, value, by_line=False):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _answer(trace: Trace) -> str:
    return recorded(trace.output, "the answer")
