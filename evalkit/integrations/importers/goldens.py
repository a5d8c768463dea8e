"""Flat cases under several names: DeepEval's goldens, AgentCore's scenarios and the datasets of AWS's samples."""

import re
from typing import Any

from evalkit.agents.values import Json, as_name, as_object, as_text, at, decoded, first, objects_in
from evalkit.integrations.importers.draft import Draft, quoted
from evalkit.integrations.importers.rows import Row
from evalkit.integrations.importers.yaml_text import typed
from evalkit.records.base import written

ID = ("id", "case_id", "test_id", "scenario_id")
PROMPT = ("input", "prompt", "query", "question", "user_input")
REFERENCE = ("expected_output", "expected_response", "expected_answer", "expected", "reference", "ground_truth")
REQUIREMENTS = ("expected_behavior", "expected_behaviour", "expected_outcome", "assertions", "rubric")
TOOLS = ("expected_tools", "expected_trajectory", "expected_tool_use")
TAGS = ("tags", "category")
OUR_KEYS = ("assert", "limits", "forbidden_tools", "judges", "critical", "trajectory_match", "tier", "weight")
COLUMNS = (*ID, "name", *PROMPT, *REFERENCE, *REQUIREMENTS, *TOOLS, *TAGS)
ARGUMENTS = ("input_parameters", "inputParameters", "arguments", "args", "tool_input")


def is_own(value: Any) -> bool:
    return bool(_filled(value).keys() & {*PROMPT, "turns"})


def read(row: Row) -> Draft:
    """Each key is taken out of `fields` as it is read, so what remains is what did not carry over."""
    fields = _filled(row.value)
    draft = Draft(row.place, case_id=as_name(_take(fields, *ID)))
    draft.title = None if draft.case_id else as_name(fields.pop("name", None))
    if turns := objects_in(fields.pop("turns", None)):
        fields = _first_turn(draft, turns, fields)
    prompt = _take(fields, *PROMPT)
    draft.prompt = as_name(at(prompt, "prompt") or prompt)
    if (reference := _take(fields, *REFERENCE)) is not None:
        draft.add({"reference": written(at(reference, "text") or reference)}, "the expected answer")
    has_our_assertions = any("tool" in item for item in objects_in(fields.get("assertions")))
    for key in (*OUR_KEYS, "assertions") if has_our_assertions else OUR_KEYS:
        if key in fields:
            draft.add({key: typed(decoded(fields.pop(key)))}, quoted(key))
    for key in REQUIREMENTS:
        draft.requirements += [written(at(item, "text") or item) for item in _items(fields.pop(key, []))]
    for key in TAGS:
        if tags := _items(fields.pop(key, [])):
            draft.add({"tags": [written(tag) for tag in tags]}, quoted(key))
    _read_tools(draft, fields)
    draft.lose_keys(fields, known=())
    return draft


def _filled(value: Any) -> Json:
    """Its keys in snake case, as DeepEval writes them in either, and without empty cells."""
    return {
        re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", key).lower(): item
        for key, item in as_object(value).items()
        if item not in (None, "")
    }


def _take(fields: Json, *keys: str) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _items(value: Any) -> list[Any]:
    """A list, also when it is JSON in a cell, or one item on its own."""
    return items if isinstance(items := decoded(value), list) else [value]


def _first_turn(draft: Draft, turns: list[Json], fields: Json) -> Json:
    asked = [{"input": turn.get("content")} if "role" in turn else _filled(turn) for turn in turns if _is_users(turn)]
    draft.lose_turns(first(turn, *PROMPT) for turn in asked[1:])
    if len(asked) > 1:
        for key in (*TOOLS, *REQUIREMENTS):
            if fields.pop(key, None) is not None:
                draft.lose(f"{quoted(key)}, which is about the whole conversation")
    return fields | (asked[0] if asked else {})


def _is_users(turn: Json) -> bool:
    return turn.get("role") in (None, "user")


def _read_tools(draft: Draft, fields: Json) -> None:
    tools = decoded(_take(fields, *TOOLS))
    no_tool = str(fields.get("should_call_tool")).lower() == "false"
    if tools is None and not no_tool:
        return
    fields.pop("should_call_tool", None)
    if isinstance(tools, str) and not tools.startswith(("[", "{")):
        tools = [name.strip() for name in re.split("[,;|]", tools)]
    tools = tools or []
    if not isinstance(tools, list):
        draft.lose(f"the expected tools {quoted(tools)}: write them as a JSON list")
        return
    parameters = as_object(decoded(fields.pop("expected_params", None)))
    steps = [_step(draft, tool, parameters) for tool in tools]
    # DeepEval, which writes each tool as an object, ignores their order unless told otherwise.
    order = {"trajectory_match": "any_order"} if len(tools) > 1 and objects_in(tools) else {}
    draft.add({"expected_trajectory": steps} | order, "the expected tools")
    for name in parameters:
        if name not in tools:
            draft.lose(f"the expected parameters of {quoted(name)}, which is not an expected tool")


def _step(draft: Draft, tool: Any, parameters: Json) -> Any:
    details = as_object(tool)
    draft.lose_keys(details, known=("name", "tool_name", *ARGUMENTS))
    name = as_text(first(details, "name", "tool_name") or tool)
    arguments = first(details, *ARGUMENTS) or parameters.get(name or "")
    return {"name": name, "arguments": typed(arguments)} if arguments else name
