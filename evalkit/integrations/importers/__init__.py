"""Other tools' case files, read as cases. Nothing in them is ever run."""
