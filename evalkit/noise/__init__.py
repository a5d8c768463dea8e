"""A noise study measures how much a judge varies, and labels show how well it agrees with people."""
