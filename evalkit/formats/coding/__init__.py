"""One reader for each coding agent's JSON output."""

CUT_SHORT = "the output ends before the run does; the agent was stopped or crashed"
