"""Deploying an agent, waiting until it is ready, and tearing it down."""
