"""Tuning is trying other rules on a finished run, with no calls."""
