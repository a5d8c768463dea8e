"""The ipywidgets that the notebooks show. Importing this package loads none of them, so a headless run stays fast."""
