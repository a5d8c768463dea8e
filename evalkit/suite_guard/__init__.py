"""`--base`: holding a change to the suite as it was before the change."""
