"""A file splits into the rules that a person would see, and a deletion changes nothing else."""

import pytest

from evalkit.variants.rules import split_rules, without

AGENTS = """\
---
description: Not a rule. Nor this.
---
# Project

You are careful. Use a tool, e.g. `rg . Foo`, before you
guess. Python 3.11 is the oldest version!

Style
-----

Follow these rules:

- Use uv.
  Never pip.

  Not even in CI.
  * Pin versions
lazily continued
1. Run the tests:
   ```sh
   - not a rule
   ```
2) Commit.
Stay calm.

<!-- A note.
- Not a rule. -->
<tools>
Be brief
Answer in English
</tools>

**Commands**

| Task | Command |
|---|---|
| Lint | `make lint` |

***
> Quote this.
~~~
Unclosed. Fence.
"""
RULES = [
    "You are careful.",
    "Use a tool, e.g. `rg . Foo`, before you\nguess.",
    "Python 3.11 is the oldest version!",
    "- Use uv.\n  Never pip.\n\n  Not even in CI.",
    "* Pin versions\nlazily continued",
    "1. Run the tests:",
    "2) Commit.",
    "Stay calm.",
    "Be brief",
    "Answer in English",
    "| Lint | `make lint` |",
    "> Quote this.",
]


def rules(text):
    return [text[start:end] for start, end in split_rules(text)]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_items_rows_and_sentences_are_rules_and_layout_is_not(newline, mark):
    assert rules(mark + AGENTS.replace("\n", newline)) == [rule.replace("\n", newline) for rule in RULES]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Only a heading\n\n```\ncode\n```\n", []),
        ("\ufeff- One\n- Two", ["- One", "- Two"]),
        ("    Indented as in code. Still rules.", ["Indented as in code.", "Still rules."]),
        ("---\nBe kind.\n---\nBe brief.", ["Be kind.", "Be brief."]),
        ("be kind.\nbe brief.", ["be kind.", "be brief."]),
        ("请用中文。不要猜。", ["请用中文。", "不要猜。"]),
        ("Run this:\n```\nmake\n```\n#1 rule: be kind.", ["Run this:", "#1 rule: be kind."]),
    ],
)
def test_unusual_files(text, expected):
    assert rules(text) == expected


@pytest.mark.parametrize(
    ("text", "deleted", "expected"),
    [
        ("# T\r\n- a\r\n  b\r\n- c\r\n", [0], "# T\r\n- c\r\n"),
        ("- a\n  - b\n- c", [1, 2], "- a\n"),
        ("One. Two. Three.\n", [1], "One. Three.\n"),
        ("One. Two. Three.\n", [2], "One. Two.\n"),
        ("# T\nOne. Two.\n# U\n", [0, 1], "# T\n# U\n"),
        ("- same\n- same\n", [1], "- same\n"),
    ],
)
def test_a_deletion_leaves_the_rest_as_it_is(text, deleted, expected):
    spans = split_rules(text)
    assert without(text, [spans[index] for index in deleted]) == expected
