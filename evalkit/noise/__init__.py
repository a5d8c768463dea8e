"""Noise studies and labels: how much a judge varies, and how well it agrees with people."""
