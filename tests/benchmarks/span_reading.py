"""Times reading a collector's span file at its usual size and at ten times that.

python -m tests.benchmarks.span_reading
"""

import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from evalkit.integrations.traces import read_traces
from tests.fakes.span_exports import otlp, refund_run

USUAL_DRAWS = 1000


def write_spans(path, draws, one_session):
    with path.open("w") as file:
        for number in range(1, draws + 1):
            session = {"session.id": "one" if one_session else str(number)}
            print(json.dumps(otlp(refund_run(number, **session))), file=file)


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(path, draws):
    memory, start = peak_mb(), time.process_time()
    traces = read_traces(path)
    seconds = time.process_time() - start
    assert sum(len(trace.tool_calls) for trace in traces) == 2 * draws
    assert sum(trace.input_tokens for trace in traces) == 30 * draws
    return sum(trace.span_count for trace in traces), seconds, peak_mb() - memory


def main():
    print("| Layout | Spans | File MB | CPU s | Added MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "spans.jsonl"
        for layout, one_session in (("a session a draw", False), ("one long session", True)):
            for draws in (USUAL_DRAWS, 10 * USUAL_DRAWS):
                write_spans(path, draws, one_session)
                with ProcessPoolExecutor(1) as fresh:
                    spans, seconds, memory = fresh.submit(measure, path, draws).result()
                print(f"| {layout} | {spans:,} | {path.stat().st_size / 1e6:.1f} | {seconds:.2f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
