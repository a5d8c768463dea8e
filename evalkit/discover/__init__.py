"""Discovery finds failures on prompts that the suite does not have."""
