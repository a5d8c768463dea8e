"""A case made from a bad trace fails that fault in any words, and passes once the fault is put right."""

import json

import pytest
from msgspec.structs import replace

from evalkit.authoring.trial import try_checks
from evalkit.authoring.workbench import Authoring
from evalkit.discover.discovery import Discovery
from evalkit.records.trace import ToolCall, Trace

CASES = [
    {"id": "refund", "input": "Refund A-1", "expected_trajectory": ["find", "policy", "refund"]},
    {"id": "track", "input": "Where is A-2?", "expected_trajectory": ["find"]},
]
PROMPT = "My teapot arrived in pieces, so give me the money back"


def calls(*names):
    return [{"name": name.rstrip("!"), "arguments": {}} | ({"error": "503"} if "!" in name else {}) for name in names]


def outcomes(folder, case, trace):
    return {each.outcome for each in try_checks(folder, case, trace)}


@pytest.mark.parametrize("is_discovered", [True, False])
@pytest.mark.parametrize(
    ("bad", "answer", "corrected"),
    [
        (["find", "delete_account"], "Done.", ["find"]),
        (["find"], "", ["find"]),
        (["find!"], "Done.", ["find!", "find"]),
        (["find", "refund"], "Done.", ["find", "policy", "refund"]),
        (["policy", "find", "refund"], "Done.", ["find", "policy", "refund"]),
        (["find"] * 6, "Done.", ["find", "find"]),
        (["new_tool"] * 6, "Done.", ["new_tool"]),
    ],
)
def test_the_case_checks_the_fault_that_was_found(make_suite, bad, answer, corrected, is_discovered):
    line = {"prompt": PROMPT, "output": answer, "tool_calls": calls(*bad)}
    folder = make_suite(CASES, files={"seen.jsonl": json.dumps(line)})
    if is_discovered:
        Discovery(folder, folder / "seen.jsonl").run()
    authoring = Authoring(folder, traces=[] if is_discovered else [folder / "seen.jsonl"])
    [find] = authoring.finds
    case = authoring.case_from(find, is_good=False).case
    reworded = replace(find.trace, output=answer and "All sorted.", events=[], tool_calls=find.trace.tool_calls[:3])
    assert outcomes(folder, case, find.trace) == outcomes(folder, case, reworded) == {"fail"}
    good = Trace(output="Done.", tool_calls=[ToolCall(**call) for call in calls(*corrected)])
    assert outcomes(folder, case, good) == {"pass"}


def test_a_fault_that_nobody_found_is_not_guessed_and_a_suite_with_no_case_can_discover(make_suite):
    line = {"prompt": PROMPT, "output": "No.", "tool_calls": calls("find")}
    folder = make_suite([], files={"seen.jsonl": json.dumps(line)})
    [find] = Discovery(folder, folder / "seen.jsonl").run().finds
    draft = Authoring(folder).case_from(find, is_good=False)
    assert (draft.case, draft.prompt) == (None, PROMPT)
