"""All that author_cases.ipynb works on."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from evalkit.authoring.case_file import CaseKeys, case_table
from evalkit.authoring.drafts import CaseBook, EditedCase
from evalkit.authoring.suggestions import (
    FOUND,
    Suggestion,
    banned_tools,
    checks_it_fails,
    checks_it_passes,
    needed_tools,
)
from evalkit.discover.finds import FINDS_FILE, Find
from evalkit.discover.symptoms import Check, Examiner, gravest_check
from evalkit.integrations.traces import iter_traces
from evalkit.records.base import Record, written
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.settings import Settings, Suite
from evalkit.records.trace import NO_BOOKKEEPING, Bookkeeping, FrozenTrace, Message, SavedTrace, Trace
from evalkit.running.recording import prompt_key
from evalkit.scoring.judges.rubric import rubric_files
from evalkit.store.documents import append_lines, read_lines, whole_lines
from evalkit.store.files import packaged, scratch_folder
from evalkit.store.parsing import did_you_mean, is_typo
from evalkit.store.redaction import current_redactor, redacting
from evalkit.store.run_folder import RunFolder, default_out
from evalkit.store.settings import SETTINGS_FILE, read_settings
from evalkit.store.suite import FROZEN_FILE, RUBRICS_FOLDER, read_frozen

GOLDEN_TAG = "golden"
MOST_TRACES_A_SOURCE = 10
MOST_FINDS = 500


class Sample(NamedTuple):
    """A trace that a case can be tried on, and where it came from. `fault` is discovery's check for it."""

    origin: str
    trace: Trace
    bookkeeping: Bookkeeping = NO_BOOKKEEPING
    fault: Check | None = None


class _Drawn(Record, frozen=True, kw_only=True):
    """A draw that was paid for, as it is noted so that it outlives the kernel."""

    script: str
    origin: str
    trace: Trace
    bookkeeping: Bookkeeping


def script_of(case: Case) -> str:
    """All that the agent is given. A trace can be checked against a case only if it was made with the same."""
    inputs = [prompt_key(written(each)) for each in case.inputs]
    return json.dumps([inputs, case.user, case.max_turns, case.history, case.context], sort_keys=True)


def user_turns(trace: Trace) -> list[str]:
    said = [event.content for event in trace.events if isinstance(event, Message) and event.role == "user"]
    return said if len(said) > 1 else [trace.prompt or "".join(said)]


def _script_in(trace: Trace) -> str:
    return script_of(Case(id="-", turns=[*user_turns(trace)]))


class Authoring:
    """A suite's cases, the traces at hand, and the finds that are not yet cases. Every trace is redacted.

    `tools` are those given, and those that a find or a trace of one of today's cases has called.
    """

    def __init__(
        self,
        folder: Path,
        *,
        traces: Sequence[Path] = (),
        finds: Path | None = None,
        tools: Iterable[str] = (),
        restore: bool = False,
    ) -> None:
        self.folder = folder.absolute()
        self.settings: Settings = read_settings(folder / SETTINGS_FILE)
        self.book = CaseBook(folder / self.settings.cases, self.doubts, restore=restore)
        self._drawn: dict[str, list[Sample]] = defaultdict(list)
        self._drawn_at = self.folder / ".evalkit" / "drawn.jsonl"
        for each in whole_lines(self._drawn_at, _Drawn) if restore else ():
            self._note_drawn(each)
        self._versions: dict[str, Case] = {}
        self.use(traces=traces, finds=finds, tools=tools)

    def use(self, *, traces: Sequence[Path], finds: Path | None, tools: Iterable[str]) -> None:
        """Take other parameters. The edits and the draws that were paid for stay."""
        self._trace_files, self._given_finds, self._given_tools = traces, finds, set(tools)
        self.read_traces()

    @property
    def problems(self) -> list[str]:
        """Why each file that cannot be read now is left out."""
        return [*(self.book.unreadable.problems if self.book.unreadable else ()), *self._unread]

    @property
    def trace_files(self) -> list[Path]:
        """The files that `read_traces` reads."""
        own = [self.folder / SETTINGS_FILE, self.folder / FROZEN_FILE, RunFolder(default_out(self.folder)).verdict]
        return [*own, self._finds_file, *self._trace_files]

    def code_files(self, case: Case | None) -> list[Path]:
        """The files, besides the case file, on which the results of the case's checks and judges rest."""
        named = [each.rpartition(":")[0] for asserts in (case.all_asserts if case else []) for each in asserts.python]
        files = [*self.folder.glob("*.py"), *self.folder.glob(f"{RUBRICS_FOLDER}/*"), self.folder / SETTINGS_FILE]
        return [*files, *(self.folder / name for name in named)]

    def read_traces(self) -> None:
        self.tools = set(self._given_tools)
        self.finds: list[Find] = []
        self.finds_left_out = 0
        self._unread: list[str] = []
        self._recorded: dict[str, list[Sample]] = defaultdict(list)
        cases = {draft.saved.id: draft.saved for draft in self.book.drafts if draft.saved}
        self._versions |= {case.fingerprint: case for case in cases.values()}
        with redacting(self.folder) as redactor:
            with self._noting_problems():
                self.settings = read_settings(self.folder / SETTINGS_FILE)
            with self._noting_problems():
                for find in (
                    read_lines(self._finds_file, Find) if self._given_finds or self._finds_file.exists() else ()
                ):
                    self._add_find(redactor.record(find), "the find")
            for path in self._trace_files:
                with self._noting_problems():
                    self._collect(self._matched(iter_traces(path, case_ids=cases), cases, path.name), path.name)
            if (last_run := RunFolder(default_out(self.folder))).verdict.exists() and last_run.saved_run.exists():
                with self._noting_problems():
                    ran = {case.id: case for case in last_run.read_run().run.cases}
                    self._versions |= {case.fingerprint: case for case in ran.values()}
                    self._collect(((ran.get(each.case_id), each) for each in last_run.read_traces()), "last run")
            with self._noting_problems():
                frozen = read_frozen(self.folder / FROZEN_FILE)
                self._collect(((self._versions.get(each.case_fingerprint or ""), each) for each in frozen), "baseline")

    def samples(self, draft: EditedCase) -> list[Sample]:
        """The traces of the draft's conversation as it now stands, the newest first."""
        with suppress(InputError):
            script = script_of(draft.conversation())
            return [*self._drawn.get(script, []), *self._recorded.get(script, [])]
        return []

    def add_drawn(self, case: Case, saved: SavedTrace) -> Sample:
        drawn = _Drawn(script=script_of(case), origin=f"the agent on {datetime.now():%d %b at %X}", **saved._asdict())
        sample = self._note_drawn(drawn)
        self._given_tools.update(call.name for call in sample.trace.known_calls if call.name)
        self.tools |= self._given_tools
        if not self.folder.resolve().is_relative_to(packaged("")):
            scratch_folder(self.folder)
            with redacting(self.folder):
                append_lines(self._drawn_at, [drawn])
        return sample

    def suggestions(self, draft: EditedCase, sample: Sample, *, is_good: bool) -> list[Suggestion]:
        """Checks that the draft does not have yet. An expected trajectory that it has is left alone."""
        prompt, trace = "\n".join(map(written, draft.conversation().inputs)), sample.trace
        others = [each.trace for each in self.samples(draft) if each.trace is not trace and each.trace.error is None]
        if is_good:
            alike = [each for each in others if _tools_of(each) == _tools_of(trace) and getattr(each, "passed", True)]
            found = checks_it_passes(prompt, trace, alike)
        else:
            good = [each for each in others if isinstance(each, FrozenTrace) and each.passed]
            found = checks_it_fails(prompt, trace, good, sorted(self.tools), sample.fault or self._fault_in(trace))
        return [each for each in found if draft.case is None or self._adds_to(draft.case, each)]

    def _adds_to(self, case: Case, suggestion: Suggestion) -> bool:
        """Whether the check is new to the case, and contradicts none that it has."""
        if "expected_trajectory" in suggestion.keys and case.expected_trajectory is not None:
            return False
        draft = EditedCase(case)
        draft.add_checks([suggestion.keys])
        if draft.case is None or (case.expected_trajectory == [] and {*needed_tools(draft.case)}):
            return False
        return case_table(draft.case) != case_table(case) and {*self.doubts(draft.case)} <= {*self.doubts(case)}

    def case_from(self, find: Find, *, is_good: bool) -> EditedCase:
        """A weighted case with all of the trace's user turns. A bad trace gives it a check if its fault is known."""
        turns = user_turns(find.trace)
        if not all(turn.strip() for turn in turns):
            raise InputError("This trace does not record what the user said, so no case can be made from it.")
        table: CaseKeys = {"turns": turns} if len(turns) > 1 else {"input": turns[0]}
        if is_good:
            checks = [each.keys for each in checks_it_passes("\n".join(turns), find.trace)]
        else:
            found = checks_it_fails("", find.trace, fault=find.check or self._fault_in(find.trace))
            checks = [each.keys for each in found if each.why == FOUND]
            table |= {"description": f"Made from a bad trace. {find.reasons[0]}"} if checks and find.reasons else {}
            if len(turns) > 1 and checks and "must_match" in checks[0].get("assert", {}):
                # On the whole conversation, an earlier turn's reply would satisfy it.
                table["turns"], checks = [*turns[:-1], {"input": turns[-1]} | checks[0]], []
        draft = self.book.add(table | {"tags": [GOLDEN_TAG], "weight": find.weight})
        draft.add_checks(checks)
        return draft

    def cases_of_finds(self) -> list[EditedCase | None]:
        """For each find, the case that has its user turns, if one has."""
        prompts = {prompt_key(user_turns(find.trace)[0]) for find in self.finds}
        drafts = {}
        for draft in self.book.drafts:
            if not draft.is_deleted and prompt_key(draft.prompt) in prompts:
                with suppress(InputError):
                    drafts[script_of(Case(id="-", turns=[*map(written, draft.conversation().inputs)]))] = draft
        return [drafts.get(_script_in(find.trace)) for find in self.finds]

    def doubts(self, case: Case) -> Iterator[str]:
        """The problems of a well-formed case that would stop the gate, or keep a check from ever holding or failing."""
        for part in case.parts.values():
            needed, banned = set(needed_tools(part)), set(banned_tools(part))
            for tool in sorted(needed & (banned | set(banned_tools(case)))):
                yield f'the tool "{tool}" is both needed and forbidden; remove one'
            for tool in sorted(filter(re.compile(r"[\s=~]").search, (needed | banned) - self.tools)):
                yield (
                    f'"{tool}" is not one tool; put a comma between names, and an argument under Arguments. '
                    "If it is a tool's name, add it to the parameter tools"
                )
        for reference in (each for asserts in case.all_asserts for each in asserts.python):
            source = reference.rpartition(":")[0]
            if not source or (source.endswith(".py") and not (self.folder / source).is_file()):
                yield f'the check "{reference}" names no file in the suite; write it as "checks.py:function"'
        known, judge = [*rubric_files(self.folder), *self.settings.rules], self.settings.judge
        needs_rubric = judge and not judge.python and judge.provider != "agentcore"
        for name in (name for name in case.judges if name not in known):
            if needs_rubric or any(is_typo(name, each) for each in known):
                way = f"write {RUBRICS_FOLDER}/{name}.md" if needs_rubric else f"give it a [rules.{name}] table"
                yield f'there is no judge "{name}"; if it is a new one, {way}. Otherwise, {did_you_mean(name, known)}'

    @property
    def _finds_file(self) -> Path:
        found = self._given_finds or default_out(self.folder, "discover")
        return found if self._given_finds and not found.is_dir() else found / FINDS_FILE

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._unread += map(current_redactor().text, error.problems)

    def _note_drawn(self, drawn: _Drawn) -> Sample:
        self._drawn[drawn.script].insert(0, sample := Sample(drawn.origin, drawn.trace, drawn.bookkeeping))
        return sample

    def _fault_in(self, trace: Trace) -> Check | None:
        cases, frozen = (
            [draft.saved for draft in self.book.drafts if draft.saved],
            read_frozen(self.folder / FROZEN_FILE),
        )
        suite = Suite(folder=self.folder, agent_folder=self.folder, settings=self.settings, cases=cases, frozen=frozen)
        return gravest_check(Examiner(suite).symptoms(trace, ()))

    def _matched(self, traces: Iterable[Trace], cases: dict[str, Case], source: str) -> Iterator[tuple[Case, Trace]]:
        """Recorded traces with their cases. One whose user said something else becomes a find."""
        by_script = {script_of(case): case for case in cases.values()}
        for trace in traces:
            case, said = cases.get(trace.case_id), prompt_key(user_turns(trace)[0])
            if case and case.inputs and said and prompt_key(case.prompt) not in said:
                case = None
            if case := case or by_script.get(_script_in(trace)):
                yield case, trace
            elif said and _script_in(trace) not in self._recorded:
                self._add_find(Find(trace=current_redactor().record(trace)), source)

    def _collect(self, traces: Iterable[tuple[Case | None, Trace]], source: str) -> None:
        """Each trace is filed under the case as it was when the trace was made, which may since have been edited."""
        redactor = current_redactor()
        today = {draft.saved.id for draft in self.book.drafts if draft.saved}
        taken: Counter[str] = Counter()
        for case, trace in traces:
            if case is None or case.id not in today:
                continue
            self.tools.update(redactor.text(call.name) for call in trace.known_calls if call.name)
            if taken[case.id] < MOST_TRACES_A_SOURCE:
                self._recorded[script_of(case)].append(Sample(f"{source}, draw {trace.draw}", redactor.record(trace)))
            taken[case.id] += 1

    def _add_find(self, find: Find, source: str) -> None:
        if len(self.finds) == MOST_FINDS:
            self.finds_left_out += 1
            return
        self.finds.append(find)
        self.tools.update(call.name for call in find.trace.known_calls if call.name)
        self._recorded[_script_in(find.trace)].append(Sample(source, find.trace, fault=find.check))


def _tools_of(trace: Trace) -> set[str]:
    return {call.name for call in trace.known_calls}


def case_fields(case: Case) -> dict[str, str]:
    """What the case asks for, under the keys of its line in the case file."""
    table = case.table()
    asserts = {f"assert.{key}": value for key, value in table.pop("assert", {}).items()}
    return {key: _as_text(value) for key, value in (table | asserts).items() if key not in ("id", "input")}


def _as_text(value: object) -> str:
    if isinstance(value, list) and value:
        return "\n".join(map(_as_text, value))
    return written(value)
