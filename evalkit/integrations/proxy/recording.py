"""A recording holds main's draws with their model calls, one case to a line, so that a change can be replayed on them.

Each request repeats the conversation before it, and a stream repeats its envelope with every token. So the draws of a
case are compressed together, after their secrets are removed.
"""

import lzma
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from evalkit.agents.chat import cut_off, read_messages
from evalkit.agents.session import Session
from evalkit.integrations.proxy.calls import Call
from evalkit.integrations.proxy.tape import Matching, Tape
from evalkit.records.base import Record, fingerprint
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.run import Finding, RunInfo
from evalkit.records.score import Score
from evalkit.records.settings import Suite
from evalkit.records.trace import ModelCall
from evalkit.running.run_log import DrawKey, RunLog
from evalkit.store.documents import stamped, whole_lines
from evalkit.store.files import write_atomic
from evalkit.store.git import git_answer
from evalkit.store.run_folder import is_ours
from evalkit.store.suite import ADDITIONS_FOLDER, REPLAY_FILE

JOURNAL_FILE = "model-calls.jsonl"
MAX_CASE_BYTES = 2**29


class RecordedDraw(Record, frozen=True, kw_only=True):
    """One of main's draws with its model calls.

    `trace` is as `Matching.stored` gives it, and `scores` are those of the code checks and the judges.
    """

    calls: list[Call]
    trace: dict[str, Any]
    scores: list[Score]
    user_calls: int = 0


class RecordedCase(Record, frozen=True, kw_only=True):
    """A line of `replay.jsonl`.

    Attributes:
        commit: The commit that was drawn.
        uncommitted: Whether a gate drew it with edits that this commit lacks.
        failed: Whether the gate that drew it did not pass.
        fingerprint: The case's, which covers its checks.
        inputs: A fingerprint of all that the case gives the agent, and of its simulated user.
        entry: A fingerprint of its baseline entry. A recording from before that entry may be of a worse agent.
        judges: For each judge, a fingerprint of it and of what it reads in the case.
        variables: The base-URL variables that its calls came through.
        draws: The `RecordedDraw`s, as MessagePack in xz.
    """

    case_id: str
    commit: str | None = None
    uncommitted: bool = False
    failed: bool = False
    fingerprint: str
    inputs: str
    entry: str
    judges: dict[str, str] = {}
    variables: list[str]
    draws: bytes

    def unpacked(self) -> list[RecordedDraw]:
        """Its draws, or none if they are damaged."""
        try:
            packed = lzma.LZMADecompressor().decompress(self.draws, MAX_CASE_BYTES)
            return msgspec.msgpack.decode(packed, type=list[RecordedDraw])
        except (lzma.LZMAError, msgspec.DecodeError):
            return []


def inputs_of(case: Case, info: RunInfo) -> str:
    user = [case.user, case.max_turns, info.user] if case.user else None
    return fingerprint([case.inputs, case.history, case.context, user])


def entry_of(case_id: str, baseline: Baseline | None) -> str:
    return fingerprint(baseline.cases.get(case_id) if baseline else None)


def judges_of(case: Case, info: RunInfo) -> dict[str, str]:
    judged = replace(case, asserts=None, limits=None, forbidden_tools=[]).fingerprint
    known = info.judge.fingerprints if info.judge and not info.no_judges else {}
    return {name: fingerprint([known[name], judged]) for name in case.judge_names if name in known}


def read_recordings(
    suite: Suite, file: Path | None, base: str | None
) -> tuple[dict[str, RecordedCase], set[str], list[Finding]]:
    """Each case's recording, from `file` or else the suite's own, and the cases whose recording is provably main's."""
    home = suite.folder if base is None else suite.base and suite.base.suite.folder
    paths = [home / REPLAY_FILE, *sorted(home.glob(f"{ADDITIONS_FOLDER}/*/{REPLAY_FILE}"))] if home else []
    lines = [(line, base is not None) for path in paths for line in cases_in(path)]
    given = [(line, False) for line in cases_in(file)] if file else []
    if file and base is not None:
        given = _mains_cases(file, suite)
    message = f"{file} holds no recording of main that can be read, so it was not used."
    findings = [Finding(code="recording_unused", level="note", message=message)] if file and not given else []
    usable = [
        (line, is_mains)
        for line, is_mains in lines + given
        if line.entry == entry_of(line.case_id, suite.baseline) and (is_mains or not line.failed)
    ]
    proven = {line.case_id: is_mains for line, is_mains in usable}
    return {line.case_id: line for line, _ in usable}, set(filter(proven.get, proven)), findings


def cases_in(path: Path) -> list[RecordedCase]:
    """What is damaged or absent is left out, which only costs live draws."""
    try:
        return list(whole_lines(path, RecordedCase))
    except (OSError, InputError):
        return []


def _mains_cases(file: Path, suite: Suite) -> list[tuple[RecordedCase, bool]]:
    """A file that git tracks is read from the base. Of any other, only what was drawn from the base's history counts.

    A shallow clone lacks that history, so there a case that may be of it is given too, with False.
    """
    if suite.base is None:
        return []
    tree, path = suite.base.tree, file.resolve()
    ask = partial(git_answer, cwd=tree.repository)
    if path.is_relative_to(tree.repository):
        name = path.relative_to(tree.repository)
        if ask("--literal-pathspecs", "ls-files", "--", name.as_posix()):
            return [(line, True) for line in cases_in(tree.root / name)]
    mains, own = (set((ask("rev-list", span) or "").split()) for span in (tree.commit, f"{tree.commit}..HEAD"))
    is_shallow = ask("rev-parse", "--is-shallow-repository") == "true"
    return [
        (line, line.commit in mains)
        for line in cases_in(path)
        if not line.uncommitted and (line.commit in mains or (is_shallow and line.commit and line.commit not in own))
    ]


def write_recording(path: Path, lines: Iterable[RecordedCase]) -> None:
    """A file of that name that is the user's own stays. With nothing to record, no file is left."""
    if path.exists() and not is_ours(path):
        return
    if encoded := [stamped(msgspec.json.encode(line)) for line in lines]:
        write_atomic(path, encoded)
    else:
        path.unlink(missing_ok=True)


class _Taped(Record, frozen=True, kw_only=True):
    """A line of the journal. `calls` is empty for a draw that cannot be replayed."""

    case_id: str
    draw: int
    session_id: str
    calls: bytes = b""


class Recorder:
    """The calls of a run's live draws. They are also kept in a journal, from which the run can resume."""

    def __init__(self, matching: Matching, folder: Path, *, resume: bool) -> None:
        self._matching, self._journal = matching, folder.absolute() / JOURNAL_FILE
        earlier = whole_lines(self._journal, _Taped) if resume else ()
        self._taped: dict[DrawKey, _Taped] = {(each.case_id, each.draw): each for each in earlier}
        self._may_write = not self._journal.exists() or is_ours(self._journal)

    def add(self, session: Session, tape: Tape) -> None:
        calls = [call for call in tape.calls if not call.outage()]
        taped = _Taped(case_id=session.case.id, draw=session.draw, session_id=session.id)
        if tape.has_all and all(map(self._can_be_replayed, calls)):
            stored = [self._matching.stored_call(call, session.id) for call in calls]
            taped = replace(taped, calls=zlib.compress(msgspec.msgpack.encode(stored), 1))
        if self._may_write:
            with self._journal.open("ab" if self._taped else "wb") as file:
                file.write(stamped(msgspec.json.encode(taped)))
        self._taped[session.case.id, session.draw] = taped

    def cases(self, log: RunLog, baseline: Baseline | None) -> Iterator[RecordedCase]:
        """Those whose every live draw can be replayed, and that used the proxy."""
        run, scores, keys = log.run(), defaultdict(list), defaultdict(list)
        for score in run.scores:
            scores[score.case_id, score.draw].append(score)
        for draw in run.draws:
            if not draw.unavailable and (draw.case_id, draw.draw) not in log.replayed:
                keys[draw.case_id].append((draw.case_id, draw.draw))
        for case in run.cases:
            draws = [each for key in keys[case.id] if (each := self._draw(log, key, scores))]
            calls = [call for draw in draws for call in draw.calls]
            if len(draws) == len(keys[case.id]) and any(call.is_to_a_model for call in calls):
                yield RecordedCase(
                    case_id=case.id,
                    commit=run.info.commit,
                    fingerprint=run.fingerprint(case),
                    inputs=inputs_of(case, run.info),
                    entry=entry_of(case.id, baseline),
                    judges=judges_of(case, run.info),
                    variables=sorted({call.variable for call in calls}),
                    draws=lzma.compress(msgspec.msgpack.encode(draws), preset=2),
                )

    def _draw(self, log: RunLog, key: DrawKey, scores: Mapping[DrawKey, list[Score]]) -> RecordedDraw | None:
        taped, (trace, bookkeeping) = self._taped.get(key), log.kept[key]
        if not (taped and taped.calls) or (trace.error or "").startswith("timed out"):
            return None
        calls = msgspec.msgpack.decode(zlib.decompress(taped.calls), type=list[Call])
        if sum(isinstance(event, ModelCall) for event in trace.events) > len(calls):
            return None  # The agent told of calls that went round the proxy.
        return RecordedDraw(
            calls=calls,
            trace=self._matching.stored(trace, taped.session_id),
            scores=[self._matching.redactor.record(score) for score in scores.get(key, [])],
            user_calls=len(bookkeeping.user_calls),
        )

    def _can_be_replayed(self, call: Call) -> bool:
        """A reply must be whole. One with a secret cannot be stored as it was, and a stream may hold it in pieces."""
        answer = call.answer()
        is_whole = call.is_whole or ("stream" in call.content_type and bool(answer) and not any(map(cut_off, answer)))
        words = ["".join(part for part in each.parts if isinstance(part, str)) for each in read_messages(answer)]
        has_secret = self._matching.redactor.encode([call.text, answer, words, call.joined_pieces()])[1]
        return is_whole and not has_secret and not 300 <= call.status < 400
