"""What the notebooks share: their parameters, the parts of their widgets, and their edits to the settings."""
