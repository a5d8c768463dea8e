"""Edits to the policy in `evalkit.toml` that keep the file's comments and layout."""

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
    """A settings file with unsaved changes to its policy.

    Args:
        path: The file.
        saved: The policy to start from, if the file is not to be read until `reload`.

    Attributes:
        saved: The policy in the file.
        changes: Each changed value, by its evaluator and key. The evaluator of the gate's own keys is "".
        conflicts: A sentence for each of them that another program has since set to something else.
    """

    def __init__(self, path: Path, saved: Policy | None = None) -> None:
        self.file = EditedFile(path)
        self.saved = saved or _policy_in(self.file.text, path)
        self.changes: dict[tuple[str, str], Any] = {}
        self.conflicts: dict[tuple[str, str], str] = {}

    @property
    def policy(self) -> Policy:
        """The policy that `save` would write."""
        policy = replace(self.saved, **self._changes_of(""))
        for name in dict.fromkeys(name for name, _ in self.changes if name):
            policy = with_rule(policy, name, **self._changes_of(name))
        return policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self.changes, self.conflicts = {}, {}
        for name, changes in ({"": _gate_changes(self.saved, policy)} | _rule_changes(self.saved, policy)).items():
            self.change(name, **changes)

    def rule(self, evaluator: str) -> Rule:
        """The rule as it was asked for. `policy` has the default in its place if no table could state it."""
        return replace(self.saved.rule(evaluator), **self._changes_of(evaluator))

    def change(self, evaluator: str, /, **values: Any) -> None:
        for key, value in values.items():
            self.conflicts.pop((evaluator, key), None)
            self.changes[evaluator, key] = value
            if value == _value(self.saved, evaluator, key):
                del self.changes[evaluator, key]

    def diff(self) -> list[str]:
        return self.file.diff(edit_policy(self.file.text, self.saved, self.policy))

    def save(self) -> None:
        text = edit_policy(self.file.text, self.saved, self.policy)
        policy = _policy_in(text, self.file.path)
        self.file.save(text)
        self.saved, self.changes, self.conflicts = policy, {}, {}

    def reload(self) -> None:
        """Read the file again. The unsaved changes stay on top of it."""
        fresh, before = PolicyEdit(self.file.path), self.saved
        self.file, self.saved = fresh.file, fresh.saved
        for (name, key), mine in list(self.changes.items()):
            if (theirs := _value(self.saved, name, key)) == mine:
                self.change(name, **{key: mine})
            elif theirs != _value(before, name, key):
                place = f"rules.{name}.{key}" if name else f"{_TABLES[key]}.{key}"
                news = "was removed" if theirs is None else f"became {theirs}"
                self.conflicts[name, key] = f"{place} {news} on disk after you changed it here. Save keeps yours."

    def _changes_of(self, evaluator: str) -> dict[str, Any]:
        return {key: value for (name, key), value in self.changes.items() if name == evaluator}


def _value(policy: Policy, evaluator: str, key: str) -> Any:
    return getattr(policy.rule(evaluator) if evaluator else policy, key)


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
