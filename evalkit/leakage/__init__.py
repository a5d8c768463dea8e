"""This package looks for signs that the suite has leaked into the agent, and chooses the held-out cases."""
