"""A run's redaction, for tests that call an agent or a judge without a suite."""

from pathlib import Path

from evalkit.records.settings import Settings, Suite
from evalkit.store.redaction import redacting


def redacting_settings(folder=Path(), cases=(), **tables):
    return redacting(Suite(folder=folder, agent_folder=folder, settings=Settings(**tables), cases=list(cases)))
