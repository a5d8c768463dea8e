"""Authoring is writing, trying and saving cases in a notebook."""
