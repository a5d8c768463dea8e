"""`baseline.json` and `frozen.jsonl`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from evalkit.records.baseline import Baseline
from evalkit.records.errors import InputError
from evalkit.records.trace import FrozenTrace
from evalkit.store.documents import Reread, read_document, read_lines, stamped, write_lines
from evalkit.store.files import write_atomic
from evalkit.store.redaction import redacted
from evalkit.store.strict import raise_problems

BASELINE_FILE = "baseline.json"
FROZEN_FILE = "frozen.jsonl"


def read_baseline(path: Path | str) -> Baseline:
    with _restorable(path):
        baseline = read_document(Path(path), Baseline)
    raise_problems(
        [
            f'{path} (case "{case_id}"): its lists should have one value for each draw; restore the file from git'
            for case_id, entry in baseline.cases.items()
            if not entry.checks
            or any(len(values) != len(entry.checks) for values in entry.judges.values())
            or any(len(values) not in (0, len(entry.checks)) for values in (entry.cost_usd, entry.latency_s))
        ]
    )
    return baseline


def read_frozen(path: Path) -> Iterable[FrozenTrace]:
    def read() -> Iterator[FrozenTrace]:
        with _restorable(path):
            yield from read_lines(path, FrozenTrace) if path.exists() else ()

    return Reread(read)


def write_baseline(folder: Path, baseline: Baseline, frozen: Iterable[FrozenTrace]) -> None:
    """One line a case, so that a diff shows which cases moved."""
    write_lines(folder / FROZEN_FILE, frozen)
    table = msgspec.to_builtins(redacted(baseline))
    entries = [b"    %s: %s" % (_spaced(case_id), _spaced(entry)) for case_id, entry in table.pop("cases").items()]
    head = msgspec.json.format(stamped(msgspec.json.encode(table)), indent=2).removesuffix(b"\n}")
    write_atomic(folder / BASELINE_FILE, b'%s,\n  "cases": {\n%s\n  }\n}\n' % (head, b",\n".join(entries)))


@contextmanager
def _restorable(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        way_out = f"{path}: restore it from git, or delete it and run evalkit baseline"
        raise InputError(*error.problems, way_out) from None


def _spaced(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=0)
