"""What a step tells the Actions runner: outputs, the job summary and annotations."""

import os
from collections.abc import Mapping
from pathlib import Path

from evalkit.records.run import Finding
from evalkit.records.wording import shorten
from evalkit.views.text import log_line

_MOST_OF_A_KIND = 10
_MOST_CHARACTERS = 4000
_TITLES = {
    "error": {
        "blocked": "evalkit blocked this change",
        "error": "evalkit could not run (not a regression)",
        "inconclusive": "evalkit is inconclusive (not a regression)",
    },
    "warning": {"warning": "evalkit"},
}
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def set_output(name: str, value: bool) -> None:
    _append("GITHUB_OUTPUT", f"{name}={str(value).lower()}\n")


def add_to_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def run_url() -> str:
    server = os.environ.get("GITHUB_SERVER_URL", "https://github.com")
    return f"{server}/{os.environ.get('GITHUB_REPOSITORY')}/actions/runs/{os.environ.get('GITHUB_RUN_ID')}"


def annotate(findings: list[Finding], case_places: Mapping[str, str] | None = None) -> None:
    """Print each finding as a workflow command, pinned to the "file:line" of its first case where that is known."""
    for kind, titles in _TITLES.items():
        chosen = [finding for level in titles for finding in findings if finding.level == level]
        for finding in chosen[:_MOST_OF_A_KIND]:
            properties = {"title": titles[finding.level]}
            if case_places and finding.case_ids and finding.case_ids[0] in case_places:
                file, _, line = case_places[finding.case_ids[0]].rpartition(":")
                properties |= {"file": os.path.relpath(file), "line": line}
            listed = ",".join(
                f"{key}={log_line(text).translate(_PROPERTY_ESCAPES)}" for key, text in properties.items()
            )
            message = shorten(log_line(finding.text), _MOST_CHARACTERS)
            print(f"::{kind} {listed}::{message.replace('%', '%25')}")


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(text)
