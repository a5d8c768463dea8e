"""Other tools' files, read as traces and cases."""

from evalkit.formats.reading import iter_traces, read_traces, trace_from_documents

__all__ = ["iter_traces", "read_traces", "trace_from_documents"]
