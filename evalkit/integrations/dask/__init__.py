"""Draws on a Dask cluster."""
