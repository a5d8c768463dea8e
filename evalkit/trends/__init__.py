"""Trends are the signals read from a history of the runs on main."""
