"""Judges: a model or a function that scores a trace from 0 to 1."""
