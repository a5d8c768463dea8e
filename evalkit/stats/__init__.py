"""Pure, seeded statistics on numpy arrays."""
