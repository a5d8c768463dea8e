"""Coding agents: a copy of the repository for each draw, and readers of their events."""
