"""One package for each outside system. Each is imported only when a suite or a file needs it."""
