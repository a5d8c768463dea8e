"""Ways to obtain a trace: Python functions, commands, HTTP services, coding agents and AgentCore runtimes."""

from evalkit.agents.agent import Agent, AgentSource, open_agent
from evalkit.agents.identity import agent_fingerprint, describe
from evalkit.agents.validation import check_agent

__all__ = ["Agent", "AgentSource", "agent_fingerprint", "check_agent", "describe", "open_agent"]
