"""The verbs that notebooks, the command and Python users share."""
