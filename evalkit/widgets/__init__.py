"""Each notebook has a page here. Importing one loads no widget, so that a headless run stays fast."""
