"""The translation of promptfoo's assertions into our checks."""

import re
from typing import Any

from evalkit.agents.values import Json, as_amount, as_list, as_name, as_object, at
from evalkit.integrations.importers.draft import Draft, quoted
from evalkit.integrations.importers.files import parse_yaml, typed
from evalkit.records.base import TOLERANCE, written
from evalkit.records.errors import InputError

TEXT = re.compile(r"(?P<not>not-)?(?P<any_case>i(?=contains))?(?P<kind>contains(-all|-any)?|equals|starts-with|regex)")
RUBRICS = ("llm-rubric", "g-eval", "model-graded-closedqa")
FACTS = ("factuality", "model-graded-factuality")
CODE = ("javascript", "python", "ruby", "webhook")
KEYS = ("type", "value", "threshold", "weight", "metric")
ANY_JSON = {"type": ["object", "array", "string", "number", "boolean", "null"]}
NOT_FENCED = r"\A\s*[^`\s]"  # our `json_schema` allows a code fence, and promptfoo does not
DEFAULT_CELL_THRESHOLD = 0.75

# A cell that starts with none of promptfoo's types is itself the expected answer.
CELL = re.compile(
    rf"""(?P<type>(not-)?(
        {"|".join(RUBRICS + FACTS + CODE)} | i?contains(-all|-any)? | equals | starts-with | regex | grade | fn | eval
        | (is|contains)-(json|xml|html|sql|refusal|valid-[a-z-]+) | (context|trace)-[a-z-]+ | trajectory:[a-z-]+
        | (answer|conversation)-relevance | (agent|search)-rubric | similar(:cosine|:dot|:euclidean)? | cost | latency
        | levenshtein | rouge-n | bleu | gleu | meteor | perplexity(-score)? | classifier | moderation | guardrails | pi
        | finish-reason | tool-call-f1 | skill-used | word-count
    ))(\((?P<threshold>[0-9.]+)\))?(:(?P<value>.*))?""",
    re.DOTALL | re.VERBOSE,
)
CELL_ALIASES = {"grade": "llm-rubric", "fn": "javascript", "eval": "javascript"}
LIST_ITEM = re.compile(r'[\s,]*+(?:"((?:\\.|""|[^"\\])*+)"\s*(?=,|\Z)|([^,]+))', re.DOTALL)
JAVASCRIPT_TOKEN = re.compile(r"\\.|\[\^\]|\[(?:\\.|[^\]\\])*\]|[$^]", re.DOTALL)
# In JavaScript the anchors match only at the very ends of the text, and a word is made of ASCII.
JAVASCRIPT_MEANINGS = {"^": r"\A", "$": r"\Z", "[^]": r"[\s\S]"} | {rf"\{each}": rf"(?a:\{each})" for each in "wWbB"}


def assertion_in_cell(cell: str) -> Json:
    """An `__expected` cell: `contains: Paris`, `similar(0.8): Hello`, `is-json`, or the answer itself."""
    if cell.startswith("file://") and not cell.endswith((".txt", ".json", ".yaml", ".yml")):
        return {"type": "python" if ".py" in cell else "javascript", "value": cell}
    match = CELL.fullmatch(cell)
    if not match or cell.isalpha():
        return {"type": "equals", "value": cell}
    kind = CELL_ALIASES.get(match["type"], match["type"])
    threshold = (match["threshold"] or DEFAULT_CELL_THRESHOLD) if kind in ("cost", "latency") else None
    return {"type": kind, "value": (match["value"] or "").strip() or None, "threshold": threshold}


def needs_every_assertion(assertions: list[Json], threshold: Any) -> bool:
    """Whether a test or a set fails as soon as one assertion does. With a threshold, their weighted mean decides."""
    if (needed := as_amount(threshold)) is None:
        return True
    weights = [weight for each in assertions if (weight := as_amount(each.get("weight", 1)))]
    if not weights or any(each.get("type") == "assert-set" for each in assertions):
        return not weights or needed >= 1
    return needed > 1 - min(weights) / sum(weights) + TOLERANCE


def add_assertion(draft: Draft, assertion: Json) -> None:
    """Add the checks that mean the same as the assertion, or a note on why there are none."""
    kind, value = str(assertion.get("type")).lower(), assertion.get("value")
    what = f"the assertion {quoted(kind)}" + ("" if value is None else f" with {quoted(value)}")
    if reason := _why_not_importable(kind, assertion):
        draft.lose(f"{what}: {reason}")
        return
    if kind in RUBRICS and value:
        draft.requirements += [written(item) for item in as_list(value) or [value]]
        if assertion.get("threshold") is not None:
            draft.lose(f"the threshold of {what}: set pass_at under [rules.Rubric]")
    elif kind == "similar" and isinstance(value, str):
        draft.lose(f"{what}: there is no check by embeddings, so its text is kept as the reference")
        draft.add({"reference": value}, what)
    elif fields := _fields(kind, value, as_amount(assertion.get("threshold"))):
        draft.add(fields, what)
        if kind == "is-json" and re.search(r'"format": "', written(fields)):
            draft.lose(f'each "format" in {what}: formats are not checked; use "pattern"')
    else:
        draft.lose(f"{what}: evalkit has no such check")
        return
    for key in assertion.keys() - KEYS:
        draft.lose(f"{quoted(key)} of {what}")


def _why_not_importable(kind: str, assertion: Json) -> str | None:
    value = written(assertion.get("value"))
    if kind.removeprefix("not-") in CODE:
        return 'code is never run; write it again as "assert": {"python": ...}'
    if assertion.get("transform"):
        return "it checks the output of a transform, and code is never run"
    if as_amount(assertion.get("weight")) == 0:
        return "with weight 0 it cannot fail"
    if kind == "assert-set":
        return "its threshold lets it pass with a failed assertion, which a case cannot"
    if re.search(r'(^|")(file://|package:)', value):
        return "its value is not in a file of text or data in the config's folder"
    if re.search(r"\{\{.*\}\}|\{%", value):
        return "its value is a template that needs more than the test's variables"
    return None


def _fields(kind: str, value: Any, threshold: float | None) -> Json | None:
    if text := TEXT.fullmatch(kind):
        check = _text_check(text["kind"], value, negated=bool(text["not"]), any_case=bool(text["any_case"]))
        return {"assert": check} if check else None
    if kind == "is-json":
        return {"assert": {"json_schema": _schema(value) or ANY_JSON, "must_match": [NOT_FENCED]}}
    if kind in FACTS and isinstance(value, str):
        return {"reference": value, "judges": ["Correctness"]}
    if kind in ("cost", "latency") and threshold is not None:
        return {"limits": {"cost_usd": threshold} if kind == "cost" else {"latency_s": threshold / 1000}}
    names = [as_name(name) for name in as_list(at(value, "steps") or value) or [value]]
    if not all(name and not {"*", "?"} & set(name) for name in names):
        return None
    if kind == "trajectory:tool-sequence":
        return {"expected_trajectory": names, "trajectory_match": as_object(value).get("mode", "in_order")}
    if kind in ("trajectory:tool-used", "not-trajectory:tool-used"):
        return {"assert": {"must_not_call" if kind.startswith("not-") else "must_call": names}}
    return None


def _schema(value: Any) -> Any:
    """A schema may also be written as YAML or JSON text."""
    try:
        return typed(parse_yaml(value, "the schema") if isinstance(value, str) else value)
    except InputError:
        return value


def _text_check(kind: str, value: Any, *, negated: bool, any_case: bool) -> Json | None:
    if kind == "equals" and isinstance(value, dict | list):
        return None if negated else {"json_schema": {"const": typed(value)}, "must_match": [NOT_FENCED]}
    items = [value]
    if kind.endswith(("-all", "-any")):
        items = _split_list(value) if isinstance(value, str) else as_list(value)
    if not items or any(item in (None, "") or isinstance(item, dict | list) for item in items):
        return {"equals": ""} if (kind, value, negated) == ("equals", "", False) else None
    texts = [written(item) for item in items]
    if not (negated or any_case) and kind in ("equals", "contains", "contains-all"):
        return {"equals": texts[0]} if kind == "equals" else {"contains": texts}
    patterns = _patterns(kind, texts, as_one=negated)
    return {"must_not_match" if negated else "must_match": ["(?i)" * any_case + pattern for pattern in patterns]}


def _split_list(text: str) -> list[str]:
    r"""Split at commas. An item in double quotes keeps its commas and spaces, and writes a quote as `\"` or `""`."""
    items = LIST_ITEM.findall(text.rstrip(", \t\n"))
    if any(bare.startswith('"') for _, bare in items):  # promptfoo refuses a quote that is left open
        return []
    return [bare.strip() or re.sub(r'\\(["\\])|"(")', r"\1\2", inner) for inner, bare in items]


def _patterns(kind: str, texts: list[str], *, as_one: bool) -> list[str]:
    literals = [re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text) for text in texts]
    match kind:
        case "regex":
            return [JAVASCRIPT_TOKEN.sub(lambda token: JAVASCRIPT_MEANINGS.get(token[0], token[0]), texts[0])]
        case "equals":
            return [rf"\A\s*{literals[0]}\s*\Z"]
        case "starts-with":
            return [rf"\A{literals[0]}"]
        case "contains-all" if as_one:
            return [r"(?s)\A" + "".join(f"(?=.*{literal})" for literal in literals)]
        case "contains-all":
            return literals
    return ["|".join(literals)]
