"""Ways to call an agent, and the worker processes that run a user's code."""
