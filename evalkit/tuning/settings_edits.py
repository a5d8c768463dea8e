"""This module changes the policy in `evalkit.toml`, and keeps the file's comments and layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from msgspec.structs import asdict, replace
from tomlkit.items import InlineTable, Table

from evalkit.records.policy import COST, LATENCY, Policy, Rule
from evalkit.records.score import CHECKS
from evalkit.store.files import EditedFile
from evalkit.store.settings import line_of, parse_settings, rule_problems

Edited = TypeVar("Edited", Policy, Rule)

_BOM = "\ufeff"
_TABLES = {"ratchet": "gate", "false_block_rate": "gate", "draws": "run"}


class PolicyEdit:
    """This is a settings file with an unsaved `policy`. `saved` is the policy in the file."""

    def __init__(self, path: Path) -> None:
        self.file = EditedFile(path)
        self.policy = self.saved = _policy_in(self.file.text, path)

    def diff(self) -> list[str]:
        return self.file.diff(edit_policy(self.file.text, self.saved, self.policy))

    def save(self) -> None:
        text = edit_policy(self.file.text, self.saved, self.policy)
        policy = _policy_in(text, self.file.path)
        self.file.save(text)
        self.policy = self.saved = policy

    def reload(self) -> None:
        """Read the file again, and put the unsaved changes on top of it."""
        fresh = PolicyEdit(self.file.path)
        fresh.take_edits(self)
        self.file, self.saved, self.policy = fresh.file, fresh.saved, fresh.policy

    def take_edits(self, earlier: "PolicyEdit") -> None:
        self.policy = replace(self.policy, **_gate_changes(earlier.saved, earlier.policy))
        for name, changes in _rule_changes(earlier.saved, earlier.policy).items():
            self.policy = with_rule(self.policy, name, **changes)


def with_rule(policy: Policy, evaluator: str, /, **changes: Any) -> Policy:
    """The policy with one rule changed. A rule that no table could state gives way to the default."""
    rule = replace(policy.rule(evaluator), **changes)
    has_threshold = (rule.floor, rule.ceiling, rule.delta) != (None, None, None)
    is_idle = evaluator in (COST, LATENCY) or (evaluator == CHECKS and rule.on_miss not in ("hard", "warn"))
    if (is_idle and not has_threshold) or rule == Policy().rule(evaluator):
        return replace(policy, rules={name: kept for name, kept in policy.rules.items() if name != evaluator})
    return replace(policy, rules=policy.rules | {evaluator: rule})


def edit_policy(text: str, old: Policy, new: Policy) -> str:
    """`text` is an evalkit.toml that states `old`."""
    newline = "\r\n" if 0 < text.count("\n") == text.count("\r\n") else "\n"
    document = tomlkit.parse(text.removeprefix(_BOM).replace(newline, "\n"))
    for key, value in _gate_changes(old, new).items():
        document.setdefault(_TABLES[key], {})[key] = value
    edited = document.as_string()
    for name in _rule_changes(old, new):
        if name not in new.rules:
            edited = _without_rule(edited, name)
        elif name in old.rules:
            edited = _with_changed_rule(edited, name, old.rules[name], new.rules[name])
        else:
            edited = _with_new_rule(edited, name, new.rules[name])
    return _BOM * text.startswith(_BOM) + edited.replace("\n", newline)


def _policy_in(text: str, path: Path) -> Policy:
    return parse_settings(text.removeprefix(_BOM), str(path)).policy


def _changes(old: Edited, new: Edited) -> dict[str, Any]:
    return {key: value for key, value in asdict(new).items() if value != getattr(old, key)}


def _gate_changes(old: Policy, new: Policy) -> dict[str, Any]:
    return {key: value for key, value in _changes(old, new).items() if key in _TABLES}


def _rule_changes(old: Policy, new: Policy) -> dict[str, dict[str, Any]]:
    return {name: changes for name in old.rules | new.rules if (changes := _changes(old.rule(name), new.rule(name)))}


def _with_new_rule(text: str, name: str, rule: Rule) -> str:
    table = _changes(Rule(), rule)
    table |= _needed_besides(table, name, rule)
    document: Any = tomlkit.parse(text)
    if isinstance(document.get("rules"), InlineTable):
        document["rules"][name] = table
        return tomlkit.dumps(document)
    # Among dotted keys, tomlkit would put the header where it takes in the keys after it.
    return "\n\n".join(filter(None, [text.rstrip("\n"), tomlkit.dumps({"rules": {name: table}})]))


def _with_changed_rule(text: str, name: str, old: Rule, new: Rule) -> str:
    document: Any = tomlkit.parse(text)
    table, changes = document["rules"][name], _changes(old, new)
    written = {key: value for key, value in (table.unwrap() | changes).items() if value is not None}
    _update(table, _needed_besides(written, name, new) | changes)
    return tomlkit.dumps(document)


def _needed_besides(table: dict[str, Any], name: str, rule: Rule) -> dict[str, float]:
    """A margin alone is refused, as a rule that cannot fail."""
    return {"pass_at": rule.pass_at} if any(rule_problems({name: table})) else {}


def _update(table: Any, values: Mapping[str, object]) -> None:
    for key, value in sorted(values.items(), key=lambda item: item[1] is None):
        if value is not None:
            table[key] = value
        elif (comment := table.pop(key).trivia.comment) and isinstance(table, Table):
            table.add(tomlkit.comment(comment.lstrip("# ")))


def _without_rule(text: str, name: str) -> str:
    """Deleting a table through tomlkit would take its comments along, and those above the next table."""
    document: Any = tomlkit.parse(text)
    table = document["rules"][name]
    if not isinstance(table, Table) or table.is_super_table():
        del document["rules"][name]
        return tomlkit.dumps(document)
    _update(table, dict.fromkeys(table))
    text = tomlkit.dumps(document)
    lines, header = text.split("\n"), line_of(text, ("rules", name)) - 1
    lines[header : header + 1] = filter(None, [table.trivia.comment])
    return "\n".join(lines)
