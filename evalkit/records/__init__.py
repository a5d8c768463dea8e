"""The frozen types that every other layer speaks in, and the errors."""
