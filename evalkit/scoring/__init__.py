"""Checks and judges that turn a trace into scores."""
