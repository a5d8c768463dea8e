"""Signs that the suite has leaked into the agent, and the held-out cases."""
