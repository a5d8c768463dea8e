"""promptfoo's assertions as our checks."""

import re
from typing import Any

from evalkit.agents.values import Json, as_amount, as_list, as_name, as_object, at, decoded
from evalkit.integrations.importers.draft import Draft, quoted
from evalkit.integrations.importers.yaml_text import typed
from evalkit.records.base import written

TEXT = re.compile(r"(?P<not>not-)?(?P<any_case>i)?(?P<kind>contains(-all|-any)?|equals|starts-with|regex)")
RUBRICS = ("llm-rubric", "g-eval", "model-graded-closedqa")
FACTS = ("factuality", "model-graded-factuality")
CODE = ("javascript", "python", "ruby", "webhook")
ANY_JSON = {"type": ["object", "array", "string", "number", "boolean", "null"]}

CELL = re.compile(r"(?P<type>[a-z][a-z0-9-]*)(\((?P<threshold>[0-9.]+)\))?(:(?P<value>.*))?", re.DOTALL)
CELL_ALIASES = {"grade": "llm-rubric", "fn": "javascript", "eval": "javascript", "file": "javascript"}
# A cell that starts with none of these, or of the kinds above, is itself the expected answer.
OTHER_TYPES = re.compile(
    r"(not-)?((is|contains)-(json|xml|html|sql|refusal|valid-.*)|(context|answer|conversation|trace|word)-\w+(-\w+)?"
    r"|similar|cost|latency|levenshtein|rouge-n|bleu|gleu|meteor|perplexity(-score)?|classifier|moderation|guardrails"
    r"|select-best|max-score|finish-reason|tool-call-f1|search-rubric)"
)


def assertion_in_cell(cell: str) -> Json:
    """An `__expected` cell: `contains: Paris`, `similar(0.8): Hello`, `is-json`, or the answer itself."""
    match = CELL.fullmatch(cell)
    kind = CELL_ALIASES.get(match["type"], match["type"]) if match else ""
    is_known = (
        TEXT.fullmatch(kind) or OTHER_TYPES.fullmatch(kind) or kind.removeprefix("not-") in RUBRICS + FACTS + CODE
    )
    if not match or not is_known or (match[0].isalpha() and match[0] == match["type"]):
        return {"type": "equals", "value": cell}
    value = (match["value"] or "").strip()
    return {"type": kind, "value": value or None, "threshold": match["threshold"]}


def add_assertion(draft: Draft, assertion: Json) -> None:
    kind, value = str(assertion.get("type")).lower(), assertion.get("value")
    what = f"the assertion {quoted(kind)}" + ("" if value is None else f" with {quoted(value)}")
    if kind.removeprefix("not-") in CODE:
        draft.lose(f'{what}: code is never run; write it again as "assert": {{"python": ...}}')
    elif reason := _obstacle(assertion):
        draft.lose(f"{what}: {reason}")
    elif kind in RUBRICS and value:
        draft.requirements += [written(item) for item in as_list(value) or [value]]
        if assertion.get("threshold") is not None:
            draft.lose(f"the threshold of {what}: set pass_at under [rules.Rubric]")
    elif kind == "similar" and isinstance(value, str):
        draft.lose(f"{what}: there is no check by embeddings, so its text is kept as the reference")
        draft.add({"reference": value}, what)
    elif fields := _fields(kind, value, as_amount(assertion.get("threshold"))):
        draft.add(fields, what)
    else:
        draft.lose(f"{what}: evalkit has no such check")


def _obstacle(assertion: Json) -> str | None:
    if assertion.get("transform"):
        return "it checks the output of a transform, and code is never run"
    if as_amount(assertion.get("weight")) == 0:
        return "with weight 0 it cannot fail"
    if re.search(r'(^|")(file://|package:)', written(assertion.get("value"))):
        return "its value is in another file"
    if re.search(r"\{\{.*\}\}|\{%", written(assertion.get("value"))):
        return "its value is a template that needs more than the test's variables"
    return None


def _fields(kind: str, value: Any, threshold: float | None) -> Json | None:
    if text := TEXT.fullmatch(kind):
        check = _text_check(text["kind"], value, negated=bool(text["not"]), any_case=bool(text["any_case"]))
        return {"assert": check} if check else None
    if kind == "is-json":
        return {"assert": {"json_schema": typed(decoded(value)) or ANY_JSON}}
    if kind in FACTS and isinstance(value, str):
        return {"reference": value, "judges": ["Correctness"]}
    if kind in ("cost", "latency") and threshold is not None:
        return {"limits": {"cost_usd": threshold} if kind == "cost" else {"latency_s": threshold / 1000}}
    names = [as_name(name) for name in as_list(at(value, "steps") or value) or [value]]
    if not all(name and "*" not in name for name in names):
        return None
    if kind == "trajectory:tool-sequence":
        return {"expected_trajectory": names, "trajectory_match": as_object(value).get("mode", "in_order")}
    if kind in ("trajectory:tool-used", "not-trajectory:tool-used"):
        return {"assert": {"must_not_call" if kind.startswith("not-") else "must_call": names}}
    return None


def _text_check(kind: str, value: Any, *, negated: bool, any_case: bool) -> Json | None:
    if kind == "equals" and isinstance(value, dict | list):
        return None if negated else {"json_schema": {"const": typed(value)}}
    if kind.endswith(("-all", "-any")):
        items = [part.strip() for part in value.split(",")] if isinstance(value, str) else as_list(value)
    else:
        items = [value]
    if not items or any(item is None or isinstance(item, dict | list) for item in items):
        return None
    texts = [written(item) for item in items]
    if not (negated or any_case) and kind in ("equals", "contains", "contains-all"):
        return {"equals": texts[0]} if kind == "equals" else {"contains": texts}
    patterns = _patterns(kind, texts, as_one=negated)
    return {"must_not_match" if negated else "must_match": ["(?i)" * any_case + pattern for pattern in patterns]}


def _patterns(kind: str, texts: list[str], *, as_one: bool) -> list[str]:
    literals = [re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text) for text in texts]
    match kind:
        case "regex":
            # In JavaScript ^ and $ match only at the ends of the text; in our patterns, at every line.
            return ["(?-m)" * any(anchor in texts[0] for anchor in "^$") + texts[0]]
        case "equals":
            return [rf"\A\s*{literals[0]}\s*\Z"]
        case "starts-with":
            return [rf"\A{literals[0]}"]
        case "contains-all" if as_one:
            return [r"(?s)\A" + "".join(f"(?=.*{literal})" for literal in literals)]
        case "contains-all":
            return literals
    return ["|".join(literals)]
