"""Writing, trying and saving cases in a notebook."""
