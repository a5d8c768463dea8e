"""The importer for the tasks of tau2-bench, each of which is a simulated user with what the agent should do for it."""

import re
from typing import Any

from evalkit.agents.values import Json, as_list, as_name, as_object, as_text, at, objects_in
from evalkit.integrations.importers.draft import Draft
from evalkit.integrations.importers.files import Row
from evalkit.records.base import written

PARTS = {
    "reason_for_call": "Why you are writing",
    "known_info": "What you know",
    "unknown_info": "What you do not know",
    "task_instructions": "How you go about it",
}
# The benchmark compares databases, so a task can pass without the calls that change nothing.
CHANGES_NOTHING = re.compile(r"(get|search|find|list|check|calculate|think|transfer)(_|$)")


def is_task(value: Any) -> bool:
    return isinstance(at(value, "user_scenario"), dict)


def read_task(row: Row) -> Draft:
    task = as_object(row.value)
    draft = Draft(row.place, case_id=as_name(task.get("id")))
    given = at(task, "user_scenario", "instructions")
    parts = [f"{heading}: {text}" for key, heading in PARTS.items() if (text := as_text(at(given, key)))]
    draft.simulate([at(task, "user_scenario", "persona"), as_text(given), *parts])
    if purpose := as_text(at(task, "description", "purpose")):
        draft.add({"description": purpose}, "the purpose")
    if at(task, "initial_state", "message_history"):
        draft.why_left_out = "it starts in the middle of a conversation"
    draft.keep_as_context(as_object(task.get("initial_state")), "the initial state")

    criteria = as_object(task.get("evaluation_criteria"))
    draft.requirements += map(written, as_list(criteria.get("nl_assertions")))
    for fact in as_list(criteria.get("communicate_info")):  # The benchmark ignores case and commas.
        draft.add({"assert": {"must_match": ["(?i)" + ",?".join(map(re.escape, written(fact)))]}}, "a fact to tell")
    _read_actions(draft, criteria)
    draft.lose_keys(criteria, known=("nl_assertions", "communicate_info", "actions", "reward_basis"))
    draft.lose_keys(task, known=("id", "description", "user_scenario", "initial_state", "evaluation_criteria"))
    return draft


def _read_actions(draft: Draft, criteria: Json) -> None:
    basis = as_list(criteria.get("reward_basis"))
    steps = []
    for action in objects_in(criteria.get("actions")):
        name, arguments, compared = action.get("name"), as_object(action.get("arguments")), action.get("compare_args")
        if action.get("requestor") != "user" and ("ACTION" in basis or not CHANGES_NOTHING.match(str(name))):
            pinned = {key: value for key, value in arguments.items() if compared is None or key in as_list(compared)}
            steps.append({"name": name, "arguments": pinned})
    if steps:
        draft.add({"expected_trajectory": steps, "trajectory_match": "any_order"}, "the actions")
    if "DB" in basis:
        draft.lose("the comparison of databases: only the calls that change one are expected; add assert.state")
