"""Traces from an agent's OpenTelemetry spans: a source delivers them to an inbox, where each draw finds its own."""

from evalkit.agents.telemetry.collection import Telemetry, open_telemetry

__all__ = ["Telemetry", "open_telemetry"]
