"""The one runner: it draws, checks and judges, and logs all that it pays for."""
