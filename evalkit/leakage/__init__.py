"""Signs that the suite has leaked into the agent, and the choice of held-out cases."""
