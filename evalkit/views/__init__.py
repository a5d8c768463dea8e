"""Figures, tables, Markdown and JUnit. Nothing here computes a score."""
