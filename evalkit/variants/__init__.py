"""Variants of the agent, drawn beside each other: to compare them, and to find which part of a change matters."""
