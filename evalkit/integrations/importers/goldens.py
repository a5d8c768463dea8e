"""The importers for files of prompts with their expected answers and tools.

DeepEval's goldens, AgentCore's scenarios and the datasets of AWS's samples are flat, and differ only in their keys.
Google ADK's eval sets are conversations, which a `test_config.json` beside them says how to grade.
"""

import re
from pathlib import Path
from typing import Any

from evalkit.agents.values import Json, as_amount, as_name, as_object, as_text, at, decoded, first, objects_in
from evalkit.integrations.importers.draft import Draft, quoted
from evalkit.integrations.importers.files import Row, read_document, typed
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
DEEPEVAL_KEYS = {"actual_output", "tools_called", "retrieval_context"}

ADK_MATCHES = {"IN_ORDER": "in_order", "1": "in_order", "ANY_ORDER": "any_order", "2": "any_order"}
ADK_BOOKKEEPING = ("invocation_id", "creation_timestamp")
ADK_TOOLS, ADK_JUDGED_ANSWER = "tool_trajectory_avg_score", "final_response_match_v2"
ADK_RUBRICS = ("rubric_based_final_response_quality_v1", "rubric_based_tool_use_quality_v1")


def is_golden(value: Any) -> bool:
    return not {*PROMPT, "turns", "scenario"}.isdisjoint(map(_snake_case, as_object(value)))


def read_golden(row: Row) -> Draft:
    """Each key is taken out of `fields` as it is read, so what remains is what did not carry over."""
    fields = _filled(row.value)
    draft = Draft(row.place, case_id=as_name(_take(fields, *ID)))
    draft.title = None if draft.case_id else as_name(fields.pop("name", None))
    _read_users_side(draft, fields)
    if isinstance(fields.get("context"), dict):
        draft.add({"context": typed(fields.pop("context"))}, "the context")
    if "[DEEPEVAL:" in (draft.prompt or ""):
        draft.why_left_out = "its prompt holds an image or a document"
    if (reference := _take(fields, *REFERENCE)) is not None:
        draft.add({"reference": written(at(reference, "text") or reference)}, "the expected answer")
    has_our_assertions = any("tool" in item for item in objects_in(fields.get("assertions")))
    for key in (*OUR_KEYS, "assertions") if has_our_assertions else OUR_KEYS:
        if key in fields:
            draft.add({key: _our_value(key, fields.pop(key))}, quoted(key))
    for key in REQUIREMENTS:
        draft.requirements += [written(at(item, "text") or item) for item in _items(fields.pop(key, []))]
    expectations = _filled(decoded(fields.pop("expectations", None)))
    for key, opening in (("must", "The answer must: "), ("must_not", "The answer must not: ")):
        draft.requirements += [opening + written(item) for item in _items(expectations.get(key, []))]
    for key in TAGS:
        if tags := _items(fields.pop(key, [])):
            draft.add({"tags": [written(tag) for tag in tags]}, quoted(key))
    _read_tools(draft, fields, from_deepeval=not DEEPEVAL_KEYS.isdisjoint(map(_snake_case, as_object(row.value))))
    draft.lose_keys(fields, known=())
    return draft


def _filled(value: Any) -> Json:
    """A table without its empty cells, and with its keys in snake case, as DeepEval and ADK also write camel case."""
    return {_snake_case(key): item for key, item in as_object(value).items() if item not in (None, "")}


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", key).lower()


def _our_value(key: str, value: Any) -> Any:
    """The value of one of our own keys, which in a CSV file is text."""
    if isinstance(value, str) and key in ("critical", "weight"):
        return {"true": True, "false": False}.get(value.lower(), as_amount(value) or value)
    return _names(value) if key in ("forbidden_tools", "judges") else typed(decoded(value))


def _names(value: Any) -> Any:
    """A list of names, also when it is JSON in a cell, or a cell with separators."""
    value = decoded(value)
    if isinstance(value, str) and not value.startswith(("[", "{")):
        return [name.strip() for name in re.split(r"[,;|\n]", value) if name.strip()]
    return value


def _take(fields: Json, *keys: str) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _items(value: Any) -> list[Any]:
    """A list, also when it is JSON in a cell, or one item on its own."""
    return items if isinstance(items := decoded(value), list) else [value]


def _read_users_side(draft: Draft, fields: Json) -> None:
    turns = _users_turns(fields.pop("turns", []))
    if len(turns) > 1:
        draft.converse([read_golden(Row(draft.place, turn)) for turn in turns])
    else:
        fields |= turns[0] if turns else {}
        prompt = _take(fields, *PROMPT)
        if isinstance(prompt, dict) and "prompt" not in prompt:
            draft.fields["input"], prompt = typed(prompt), written(typed(prompt))
        draft.prompt = as_name(at(prompt, "prompt") or prompt)
    # Beside a prompt of its own, a "scenario" is more likely a label than DeepEval's brief for a simulated user.
    if "scenario" in fields and (turns or not draft.prompt):
        draft.simulate([fields.pop("user_description", None), fields.pop("scenario")])


def _users_turns(given: Any) -> list[Json]:
    """Each is text, a chat message, or a golden of its own."""
    turns = [turn if isinstance(turn, dict) else {"input": turn} for turn in _items(given)]
    asked = [turn for turn in turns if turn.get("role") in (None, "user")]
    return [{"input": turn.get("content")} if "role" in turn else _filled(turn) for turn in asked]


def _read_tools(draft: Draft, fields: Json, *, from_deepeval: bool) -> None:
    tools = _names(_take(fields, *TOOLS))
    no_tool = str(fields.get("should_call_tool")).lower() == "false"
    if tools is None and not no_tool:
        return
    fields.pop("should_call_tool", None)
    tools = tools or []
    if not isinstance(tools, list):
        draft.lose(f"the expected tools {quoted(tools)}: write them as a JSON list")
        return
    parameters = as_object(decoded(fields.pop("expected_params", None)))
    steps = [_step(draft, tool, parameters) for tool in tools]
    # DeepEval, which writes each tool as an object, ignores their order unless told otherwise.
    unordered = len(tools) > 1 and (from_deepeval or objects_in(tools)) and "trajectory_match" not in draft.fields
    order = {"trajectory_match": "any_order"} if unordered else {}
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


def is_adk_case(value: Any) -> bool:
    return "eval_id" in _filled(value) or any(map(is_old_adk_turn, objects_in(at(value, "data"))))


def is_old_adk_turn(value: Any) -> bool:
    return {"query", "expected_tool_use"} <= as_object(value).keys()


def read_adk_criteria(path: Path) -> dict[str, Json]:
    """The criteria for an eval set, each as a table. By default ADK asks for exactly the expected tool calls."""
    config = path.with_name("test_config.json")
    criteria = as_object(at(read_document(config), "criteria")) if config.is_file() else {}
    tables = {name: _filled(given) or {"threshold": given} for name, given in criteria.items()}
    return tables or {ADK_TOOLS: {}}


def read_adk_case(row: Row, criteria: dict[str, Json]) -> Draft:
    """An eval case, with the checks that the criteria apply to it."""
    fields = _filled(row.value)
    draft = Draft(row.place, case_id=as_name(_take(fields, "eval_id", "name")))
    turns = [_filled(turn) for turn in objects_in(fields.pop("conversation", None))]
    turns = turns or [_from_old_adk(turn) for turn in objects_in(fields.pop("data", None))]
    session = _filled(_take(fields, "session_input", "initial_session"))
    if session.get("events"):
        draft.why_left_out = "it starts from a session's events; write them as the case's history"
    state = session.get("state") or fields.pop("initial_state", None)
    draft.keep_as_context(as_object(state), "the session's state")
    if scenario := _filled(fields.pop("conversation_scenario", None)):
        draft.prompt = as_text(scenario.pop("starting_prompt", None))
        draft.simulate([scenario.pop("conversation_plan", None)])
        draft.lose_keys(scenario, known=())
    for holder in (*(dict(criteria.get(name, {})) for name in ADK_RUBRICS), fields):
        _read_adk_rubrics(draft, holder)
    drafts = [Draft(row.place) for _ in turns] if len(turns) > 1 else [draft]
    for each, turn in zip(drafts, turns, strict=False):
        _read_adk_turn(each, turn, criteria, len(turns))
    if len(turns) > 1:
        draft.converse(drafts)
    for name in criteria:
        if name not in (ADK_TOOLS, ADK_JUDGED_ANSWER, *ADK_RUBRICS):
            draft.lose(f"the criterion {quoted(name)}: evalkit has no such check")
    draft.lose_keys(fields, known=ADK_BOOKKEEPING)
    return draft


def _read_adk_turn(draft: Draft, turn: Json, criteria: dict[str, Json], turn_count: int) -> None:
    content = turn.pop("user_content", None)
    draft.prompt = _adk_text(content)
    if any(_filled(part).keys() & {"inline_data", "file_data"} for part in objects_in(at(content, "parts"))):
        draft.why_left_out = "its prompt holds an image or a document"
    if reference := _adk_text(turn.pop("final_response", None)):
        judges = {"judges": ["Correctness"]} if ADK_JUDGED_ANSWER in criteria else {}
        draft.add({"reference": reference} | judges, "the expected answer")
    _read_adk_rubrics(draft, turn)
    _read_adk_tools(draft, turn.pop("intermediate_data", None), criteria.get(ADK_TOOLS), turn_count)
    draft.lose_keys(turn, known=ADK_BOOKKEEPING)


def _read_adk_rubrics(draft: Draft, holder: Json) -> None:
    for rubric in map(_filled, objects_in(holder.pop("rubrics", None))):
        if text := as_text(_filled(rubric.get("rubric_content")).get("text_property")):
            draft.requirements.append(text)
        else:
            draft.lose(f"the rubric {quoted(rubric)}: it has no text")


def _from_old_adk(turn: Json) -> Json:
    rest = {key: value for key, value in turn.items() if key not in ("query", "reference", "expected_tool_use")}
    uses = [
        {"name": use.get("tool_name"), "args": use.get("tool_input")}
        for use in objects_in(turn.get("expected_tool_use"))
    ]
    return rest | {
        "user_content": {"parts": [{"text": turn.get("query")}]},
        "final_response": {"parts": [{"text": turn.get("reference")}]},
        "intermediate_data": {"tool_uses": uses} if "expected_tool_use" in turn else None,
    }


def _read_adk_tools(draft: Draft, data: Any, criterion: Json | None, turn_count: int) -> None:
    """ADK scores each turn's calls 0 or 1, and compares the mean over the turns with the criterion's threshold."""
    if not isinstance(data, dict):
        return
    data = _filled(data)
    parts = [
        part for event in objects_in(data.pop("invocation_events", None)) for part in _adk_parts(event.get("content"))
    ]
    uses = objects_in(data.pop("tool_uses", None)) + [as_object(part.get("function_call")) for part in parts]
    draft.lose_keys(data, known=())
    threshold = as_amount(at(criterion, "threshold"))
    if criterion is None or (threshold is not None and threshold <= 1 - 1 / turn_count):
        draft.lose("the expected tools: by test_config.json, the case can pass without them")
        return
    match = ADK_MATCHES.get(re.sub("[- ]", "_", str(criterion.get("match_type")).strip().upper()), "exact")
    steps = [
        use.get("name")
        if criterion.get("ignore_args")
        else {"name": use.get("name"), "arguments": use.get("args") or {}, "match": "equals"}
        for use in uses
        if use
    ]
    if steps or match == "exact":  # in ADK's other modes, an empty list allows any calls
        draft.add({"expected_trajectory": steps, "trajectory_match": match}, "the expected tools")


def _adk_parts(content: Any) -> list[Json]:
    return [_filled(part) for part in objects_in(at(content, "parts"))]


def _adk_text(content: Any) -> str:
    return "\n".join(
        written(part["text"]) for part in _adk_parts(content) if "text" in part and not part.get("thought")
    )
