from evalkit.authoring.suggestions import kind_coverage, tool_coverage
from evalkit.store.cases import parse_case


def cases(**fields):
    return [parse_case({"id": case_id, "input": "Hi"} | keys) for case_id, keys in fields.items()]


def test_a_tool_is_covered_only_by_a_case_that_needs_a_call_of_it():
    suite = cases(
        a={"expected_trajectory": ["find", {"name": "pay"}, "find"], "forbidden_tools": ["wipe"]},
        b={"assert": {"must_call": ["pay", "src/x.py"], "call_counts": {"mail": 0, "log": {"min": 1}}}},
    )
    covered = [(each.name, each.case_ids) for each in tool_coverage(suite, ["mail", "find"])]
    assert covered == [("mail", []), ("wipe", []), ("find", ["a"]), ("log", ["b"]), ("pay", ["a", "b"])]


def test_the_three_kinds_of_case():
    suite = cases(
        refuses={"judges": ["Refusal"]},
        chats={"expected_trajectory": []},
        unordered={"expected_trajectory": ["a", "b"], "trajectory_match": "any_order"},
        twice={"expected_trajectory": ["a", "a"]},
        ordered={"expected_trajectory": ["a", "b"]},
    )
    assert [each.case_ids for each in kind_coverage(suite)] == [["refuses"], ["chats"], ["ordered"]]
