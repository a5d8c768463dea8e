"""The files of a small suite whose agent repeats its prompt, for tests that change a suite."""

import json

import msgspec

from evalkit.store.cases import parse_case

SETTINGS = '[agent]\npython = "agent.py:answer"\n[rules.checks]\nfloor = 0.5\n'
GOOD_AGENT = """\
import os

def answer(prompt):
    assert not any("token-that" in value for value in os.environ.values()), "the agent can see the GitHub token"
    return prompt
"""
BAD_AGENT = GOOD_AGENT.replace("return prompt", 'return prompt.replace("refund", "@octocat <b>no</b>\\n::error::no")')


def case(name, **keys):
    return {"id": name, "prompt": f"say {name}", "assert": {"must_match": name}} | keys


CASES = [case("greeting"), case("order"), case("refund")]


def cases_text(cases):
    return "".join(json.dumps(each) + "\n" for each in cases)


def baseline_text(cases, **entries):
    """Every case passes 10 of 10, unless `entries` gives it other keys."""
    table = {
        each["id"]: {"fingerprint": parse_case(each).fingerprint, "checks": [1] * 10} | entries.get(each["id"], {})
        for each in cases
    }
    return msgspec.json.encode({"format": 1, "cases": table}).decode()


def suite_files(cases=CASES, settings=SETTINGS):
    return {
        "evalkit.toml": settings,
        "agent.py": GOOD_AGENT,
        "cases.jsonl": cases_text(cases),
        "baseline.json": baseline_text(cases),
    }


def under(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}
