import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from evalkit.integrations.jupyter.settings_edits import PolicyEdit, edit_policy, with_rule
from evalkit.records.policy import Policy, Rule
from evalkit.store.settings import parse_settings

COMMENTED = """\
# Our gate.
[gate]
ratchet = "evidence"  # not strict

[rules.checks]  # the code checks
floor = 0.90

# The main judge.
[rules.Goal]
floor = 0.70  # agreed in March
delta = 0.20  # wide for now
"""
LAYOUTS = [
    "",
    COMMENTED,
    "[rules]\nGoal = { floor = 0.7, delta = 0.2 }\nchecks = { floor = 0.9 }\n",
    "rules.Goal.floor = 0.7\nrules.checks.floor = 0.9\ngate.ratchet = 'strict'\n",
    "[rules]\nGoal.floor = 0.7\nGoal.delta = 0.2\nchecks.floor = 0.9\nchecks.delta = 0.1\n",
    "rules = { Goal = { floor = 0.7 }, checks = { floor = 0.9 } }",
    "[rules.Goal]\nfloor = 0.7\n[run]\ndraws = 5\n[rules.cost]\nceiling = 1\n",
]


def edited(text, name, **changes):
    policy = parse_settings(text.removeprefix("\ufeff"), "").policy
    return edit_policy(text, policy, with_rule(policy, name, **changes))


@pytest.mark.parametrize("as_saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_moved_floor_changes_one_number(as_saved):
    assert edited(as_saved(COMMENTED), "Goal", floor=0.85) == as_saved(COMMENTED.replace("0.70", "0.85"))


def test_comments_outlive_the_key_or_table_they_stood_beside():
    assert edited(COMMENTED, "Goal", delta=None) == COMMENTED.replace("delta = 0.20  ", "")
    assert edited(COMMENTED, "checks", floor=None) == COMMENTED.replace("[rules.checks]  ", "").replace(
        "floor = 0.90\n", ""
    )


def test_a_margin_for_a_judge_with_no_table_comes_with_its_pass_at():
    assert edited("", "Help.v2", margin=0.12).strip() == '[rules."Help.v2"]\nmargin = 0.12\npass_at = 0.5'


def test_a_first_ceiling_keeps_cost_a_warning():
    rules = parse_settings(edited("", "cost", ceiling=0.25), "").rules
    assert rules == {"cost": Rule(ceiling=0.25, delta=0.5, on_miss="warn")}


lines = st.none() | st.sampled_from([0.0, 0.35, 1.0])
on_miss = st.sampled_from(["hard", "fail", "rerun", "warn"])


def rule_changes(names, **keys):
    return st.tuples(st.sampled_from(names), st.fixed_dictionaries({}, optional=keys | {"on_miss": on_miss}))


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(LAYOUTS),
    st.lists(
        rule_changes(["Goal", "Other", "Refusal"], floor=lines, delta=lines, margin=st.sampled_from([0.05, 0.1]))
        | rule_changes(["checks"], floor=lines, delta=lines)
        | rule_changes(["cost"], ceiling=lines, delta=lines),
        max_size=4,
    ),
    st.sampled_from([{}, {"ratchet": "strict"}, {"draws": 3, "false_block_rate": 0.05}]),
)
def test_whatever_the_controls_set_is_what_the_saved_file_says(text, changes, gate):
    old = parse_settings(text, "").policy
    new = replace(old, **gate)
    for name, fields in changes:
        new = with_rule(new, name, **fields)
    assert parse_settings(edit_policy(text, old, new), "").policy == new


def test_reload_keeps_both_the_edit_and_the_change_on_disk(tmp_path):
    path = tmp_path / "evalkit.toml"
    path.write_text("[rules.Goal]\nfloor = 0.7\ndelta = 0.2\n")
    edit = PolicyEdit(path)
    edit.policy = with_rule(edit.policy, "Goal", floor=0.8)
    path.write_text("[rules.Goal]\nfloor = 0.7\ndelta = 0.1\n")
    edit.reload()
    edit.save()
    assert edit.saved == Policy(rules={"Goal": Rule(floor=0.8, delta=0.1)})
    assert path.read_text() == "[rules.Goal]\nfloor = 0.8\ndelta = 0.1\n"
