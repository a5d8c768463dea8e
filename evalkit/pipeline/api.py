"""The gate and the baseline for Python callers, with no suite folder."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from evalkit.agents.user_code import UserFunction
from evalkit.integrations.connect import Function, connect_agent, prepared
from evalkit.leakage.signs import cases_to_run
from evalkit.pipeline.baseline import BASELINE_DRAWS, measure, require_own_baseline
from evalkit.pipeline.gate import follow_main, in_folder, run_and_decide
from evalkit.pipeline.result import GateResult, error_result
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import Draws, Ratchet
from evalkit.records.settings import AgentSettings, Settings, Suite
from evalkit.records.trace import FrozenTrace
from evalkit.running.errors import findings_for
from evalkit.running.recording import Source
from evalkit.running.setup import RunOptions, RunSetup
from evalkit.store.cases import parse_case, read_cases
from evalkit.store.parsing import convert, raise_problems
from evalkit.store.run_folder import RunFolder
from evalkit.store.settings import rule_problems
from evalkit.store.suite import BASELINE_FILE, FROZEN_FILE, read_baseline, read_frozen, write_baseline
from evalkit.store.traces import parse_trace
from evalkit.trends.entries import entry_of
from evalkit.trends.history import Entry

T = TypeVar("T")
Cases = Path | str | Iterable[Case | dict[str, Any]]
Table = Mapping[str, Any]
Traces = Source | Iterable[Source | dict[str, Any]]


class RecordedBaseline(Baseline, frozen=True, kw_only=True):
    """A baseline in memory, with its canary."""

    frozen: list[FrozenTrace] = []


def run_gate(
    cases: Cases,
    agent: Function | Table | None = None,
    *,
    baseline: Baseline | Path | str | None = None,
    main: Function | Table | None = None,
    history: Path | str | Iterable[GateResult | Entry] | None = None,
    judge: Function | Table | None = None,
    user: Function | Table | None = None,
    fixture: Function | None = None,
    traces: Traces | None = None,
    draws: Draws = "auto",
    ratchet: Ratchet = "evidence",
    false_block_rate: float = 0.02,
    rules: Mapping[str, Table] | None = None,
    concurrency: int = 8,
    max_usd: float | None = None,
    max_calls: int | None = None,
    tier: str | None = None,
    no_judges: bool = False,
    out: Path | str | None = None,
) -> GateResult:
    """Gate an agent, or recorded traces. Whatever goes wrong is a result with the status `error`.

    Args:
        cases: `Case` records, dicts, or the path of a case file. A check under `assert.python` may be a function.
        agent: A function, a framework's agent object, or the `[agent]` table as a dict.
        baseline: What `record_baseline` returned, or the path of a `baseline.json`.
        main: Main's agent, in any form that `agent` takes. It is called only when the run is about to block or a case
            has no baseline entry, and then only what the change did blocks.
        history: The path of a `history.jsonl`, or the results of gates on main, the oldest first.
        judge: A function of `(name, case, trace)`, or the `[judge]` table as a dict.
        user: The simulated user: a function of `(case, messages)`, or the `[user]` table as a dict.
        fixture: A generator function or context manager of the case, which is set up for each draw.
        traces: Recorded traces to use in place of the agent: `Trace` records, dicts or paths.
        draws: The draws for each case, or "auto" for as many as the verdict needs.
        ratchet: "evidence" blocks on a drop that noise does not explain, and "strict" on any drop.
        false_block_rate: How often the evidence ratchet may block an unchanged agent.
        rules: The `[rules.NAME]` tables as dicts.
        concurrency: How many calls the agent, and the judge, may have at once.
        max_usd: Stop once the calls have cost this much.
        max_calls: Stop after this many calls.
        tier: The one tier of cases to run.
        no_judges: Run the code checks alone.
        out: The folder to write the result to. Without it, nothing is written.
    """
    table = {
        "run": {"draws": draws, "concurrency": concurrency, "max_usd": max_usd, "max_calls": max_calls},
        "gate": {"ratchet": ratchet, "false_block_rate": false_block_rate},
        "rules": rules or {},
    }
    parts = {"agent": agent, "judge": judge, "user": user, "fixture": fixture}
    options = RunOptions(out=None if out is None else Path(out), tier=tier, no_judges=no_judges)

    def decide(folder: RunFolder | None) -> GateResult:
        with _set_up(cases, parts, traces, table, baseline, options) as setup, ExitStack() as stack:
            if main is not None and setup.agent:
                _connect_control(setup, main, fixture, stack)
            follow_main(setup, _entries(history))
            return run_and_decide(setup, folder)

    if out is not None:
        paths = [traces] if isinstance(traces, Path | str) else traces if isinstance(traces, list) else []
        return in_folder(replace(options, traces=[path for path in paths if isinstance(path, Path | str)]), decide)
    try:
        return decide(None)
    except Exception as error:
        return error_result(findings_for(error), suite="", out=None)


def record_baseline(
    cases: Cases,
    agent: Function | Table | None = None,
    *,
    judge: Function | Table | None = None,
    user: Function | Table | None = None,
    fixture: Function | None = None,
    traces: Traces | None = None,
    draws: int = BASELINE_DRAWS,
    rules: Mapping[str, Table] | None = None,
    concurrency: int = 8,
    max_usd: float | None = None,
    max_calls: int | None = None,
    out: Path | str | None = None,
) -> Baseline:
    """Measure how each case does now, raising `EvalkitError` if any evidence is missing.

    Args:
        cases, agent, judge, user, fixture, traces: What to measure, as for `run_gate`.
        draws: The draws for each case. It cannot be "auto".
        rules, concurrency, max_usd, max_calls: As for `run_gate`.
        out: A folder to write `baseline.json` and `frozen.jsonl` to, which must not have a baseline yet.
    """
    if out is not None and Path(out, BASELINE_FILE).exists():
        raise InputError(
            f"{Path(out, BASELINE_FILE)}: already there; move it with evalkit baseline, or delete it first"
        )
    if out is not None:
        require_own_baseline(Path(out))
    if draws == "auto":  # type: ignore[comparison-overlap]
        raise InputError("a baseline needs a number of draws")
    run = {"draws": draws, "concurrency": concurrency, "max_usd": max_usd, "max_calls": max_calls}
    table, parts = (
        {"run": run, "rules": rules or {}},
        {"agent": agent, "judge": judge, "user": user, "fixture": fixture},
    )
    with _set_up(cases, parts, traces, table, None, RunOptions()) as setup:
        measured = measure(setup, None, draws=draws)
        if out is not None:
            write_baseline(Path(out), measured.baseline, measured.frozen)
    return RecordedBaseline(**msgspec.structs.asdict(measured.baseline), frozen=measured.frozen)


def _set_up(
    cases: Cases,
    parts: dict[str, Any],
    traces: Traces | None,
    table: dict[str, Any],
    baseline: Baseline | Path | str | None,
    options: RunOptions,
) -> AbstractContextManager[RunSetup]:
    tables = {key: part for key, part in parts.items() if isinstance(part, Mapping | str | int | list)}
    if parts["fixture"] and "agent" in tables:
        raise InputError('an agent that is given as a table names its fixture there, as "fixture": "file.py:name"')
    functions: dict[tuple[str, str], Function] = {}
    settings = convert(table | tables, Settings)
    raise_problems([problem.message for problem in rule_problems(table["rules"])])
    known, frozen = _with_canary(baseline)
    here = Path.cwd()
    suite = Suite(
        folder=here,
        agent_folder=here,
        settings=settings,
        cases=_valid(cases, functions),
        baseline=known,
        frozen=frozen,
        functions=functions,
    )
    return prepared(
        suite,
        options,
        cases=cases_to_run(suite, options.tier),
        traces=None if traces is None else _sources(traces),
        **{key: part for key, part in parts.items() if key not in tables},
    )


def _connect_control(setup: RunSetup, main: Function | Table, fixture: Function | None, stack: ExitStack) -> None:
    suite = setup.suite
    source = convert(main, AgentSettings) if isinstance(main, Mapping | str | int | list) else main
    setup.control = connect_agent(source, suite.agent_folder, stack, suite.settings.run, fixture=fixture)


def _with_canary(baseline: Baseline | Path | str | None) -> tuple[Baseline | None, Iterable[FrozenTrace]]:
    if isinstance(baseline, Path | str):
        path = Path(baseline, BASELINE_FILE) if Path(baseline).is_dir() else Path(baseline)
        return read_baseline(path), read_frozen(path.absolute().with_name(FROZEN_FILE))
    if isinstance(baseline, RecordedBaseline):
        fields = msgspec.structs.asdict(baseline)
        frozen = fields.pop("frozen")
        return Baseline(**fields), frozen
    if not isinstance(baseline, Baseline | None):
        raise InputError("baseline takes what evalkit.record_baseline returned, or the path of a baseline.json")
    return baseline, ()


def _entries(history: Path | str | Iterable[GateResult | Entry] | None) -> Path | str | list[Entry] | None:
    if history is None or isinstance(history, Path | str):
        return history
    runs = list(history)
    if not all(isinstance(run, GateResult | Entry) for run in runs):
        raise InputError("history takes the path of a history.jsonl, or what evalkit.run_gate returned for main")
    return [run if isinstance(run, Entry) else entry_of(run, written="") for run in runs]


def _valid(given: Cases, functions: dict[tuple[str, str], Function]) -> list[Case]:
    if isinstance(given, Path | str):
        cases = read_cases(given)
    else:
        cases = _parsed("cases", (_with_named_checks(case, functions) for case in given), parse_case)
    counts = Counter(case.id for case in cases)
    problems = [f'duplicate id "{each}"; give each case its own' for each, count in counts.items() if count > 1]
    raise_problems(problems if cases else ["there are no cases; read some with evalkit.read_cases"])
    return cases


def _with_named_checks(case: object, functions: dict[tuple[str, str], Function]) -> object:
    """The case as plain values, with a name in place of each function. The functions go into `functions`."""
    named: dict[str, Function] = {}

    def name_of(value: object) -> str:
        if not callable(value):
            return repr(value)
        name = UserFunction(value, "check").name
        name += f" {len(named) + 1}" if name in named else ""
        named[name] = partial(value)
        named[name].__name__ = name
        return name

    table = msgspec.to_builtins(case, enc_hook=name_of)
    if isinstance(table, dict):
        functions.update({(str(table.get("id")), name): function for name, function in named.items()})
    return table


def _sources(given: Traces) -> list[Source]:
    items = [given] if isinstance(given, Source) else list(given)
    paths = [item for item in items if isinstance(item, Path | str)]
    return [*paths, *_parsed("traces", (item for item in items if not isinstance(item, Path | str)), parse_trace)]


def _parsed(name: str, items: Iterable[object], parse: Callable[[Any], T]) -> list[T]:
    """A record that was made by hand has had none of its fields checked, so it is read as a line of a file is."""
    records, problems = [], []
    for index, item in enumerate(items):
        try:
            records.append(parse(msgspec.to_builtins(item, enc_hook=repr)))
        except InputError as error:
            problems += [f"{name}[{index}]: {problem}" for problem in error.problems]
    raise_problems(problems)
    return records
