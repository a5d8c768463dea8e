"""Our own files: strict reading, redaction and atomic writing."""
