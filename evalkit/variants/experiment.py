"""An experiment draws cases from variants of the agent, under one spend cap, into a folder that can be resumed.

Every variant is scored by the working tree's cases, checks and judge. A command is written like this:

    with experiment(options, "mutate", dry_run=dry_run) as trial:
        shorter = Variant(name="without line 3", files={prompt.resolve(): text.encode()})
        if dry_run:
            return trial.describe(least, most, [shorter])

        async def steps():
            drawn = await trial.draw(shorter, {"refund": 2})  # [] if it does not run; see trial.not_running
            ...

        trial.run(steps)  # The cap, Ctrl-C or a fault ends the steps early, and adds to trial.findings.
        return trial.save(Result(..., cost=trial.cost, findings=trial.findings), None if no_report else to_html)

`--resume` runs the steps again from the start, and a draw that was paid for comes back at once. So let the steps depend
on nothing but the draws. Take all that is not `pass`, `fail` or `crash` as missing evidence.
"""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from evalkit.agents.calls import Budget
from evalkit.agents.event_loop import run_sync
from evalkit.integrations.connect import prepared
from evalkit.leakage.signs import cases_to_run
from evalkit.policy.rules import rules_of_run
from evalkit.policy.score_table import RunScores, outcomes_of
from evalkit.records.base import fingerprint, total
from evalkit.records.case import Case
from evalkit.records.errors import InputError, SpendCapReached, Unavailable
from evalkit.records.policy import COST
from evalkit.records.run import Cost, Finding, Run
from evalkit.records.settings import Suite
from evalkit.records.trace import Draw, Trace
from evalkit.records.wording import amount, counted
from evalkit.running.errors import findings_for
from evalkit.running.runner import Runner
from evalkit.running.setup import RunOptions, RunSetup, chosen
from evalkit.store.documents import write_document
from evalkit.store.files import write_atomic
from evalkit.store.parsing import raise_problems
from evalkit.store.redaction import redacted, redacting
from evalkit.store.run_folder import REPORT, RunFolder, claimed
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import read_suite
from evalkit.variants.variant import Variant, set_up
from evalkit.views.html import render, static
from evalkit.views.text import caveats

T = TypeVar("T")

MOST_OPEN = 6
DRAWS_FOLDER = "draws"

Outcome = Literal["pass", "fail", "crash", "unscored", "lost"]


class Drawn(NamedTuple):
    """A draw and how it went. It is `unscored` if a check or a judge could not say, and `lost` in an outage."""

    draw: Draw
    outcome: Outcome
    broke_hard_rule: bool


@contextmanager
def experiment(
    options: RunOptions,
    command: str,
    *,
    dry_run: bool = False,
    suite: Suite | None = None,
    cases: list[Case] | None = None,
    live: bool = True,
    budget: Budget | None = None,
) -> Iterator["Experiment"]:
    """Check the suite, and become the only writer of the command's folder.

    Args:
        options: The suite, `out`, `tier`, `cases`, `resume` and `no_judges`.
        command: The command, whose result is COMMAND.json.
        dry_run: Leave the folder alone. Nothing may then be drawn.
        suite: The suite, if it has been read.
        cases: The cases, if not those that the options pick.
        live: False if every variant is a saved run, so that no agent is needed.
        budget: The spend cap, if some of it is already spent.
    """
    folder, result = options.folder(command).path, f"{command}.json"
    with redacting(options.name), ExitStack() as stack:
        suite = suite or read_suite(options.name)
        if (folder / SETTINGS_FILE).exists():
            raise InputError(f"{folder}: this is a suite; give --out its own folder")
        if not dry_run:
            stack.enter_context(claimed(folder, command, [result, REPORT]))
            for each in _variant_folders(folder):
                if (owner := each.command()) not in (None, command):
                    raise InputError(f"{folder}: it holds the draws of evalkit {owner}; give --out another folder")
        cases = cases or chosen(cases_to_run(suite, options.tier), options.cases)
        setup = stack.enter_context(prepared(suite, options, cases=cases, traces=None if live else []))
        yield Experiment(setup, command, folder, stack, budget)


class Experiment:
    """The draws of one command. Variants take turns, so `run.concurrency` holds for all of them together.

    Attributes:
        setup: The working tree's suite, and the cases that may be drawn.
        not_running: Why each variant that could not be loaded or started could not, by its name.
        findings: What the user should know. One at the level `error` means that the command could not run.
    """

    def __init__(self, setup: RunSetup, command: str, folder: Path, stack: ExitStack, budget: Budget | None) -> None:
        self.setup, self.folder = setup, folder
        self.not_running: dict[str, str] = {}
        self.findings: list[Finding] = []
        self._command, self._stack = command, stack
        self._cases = {case.id: case for case in setup.cases}
        self._budget = budget or Budget(setup.suite.settings.run.max_usd, setup.suite.settings.run.max_calls)
        self._runners: dict[str, Runner] = {}
        self._open: dict[str, AsyncExitStack] = {}  # The one that was used last is last.
        self._has_earlier_run = True

    def check(self, variants: Iterable[Variant]) -> None:
        """Load the variants without calling them, and raise `InputError` for one that cannot run."""
        for variant in variants:
            try:
                with set_up(variant, self.setup, self._doubt):
                    pass
            except InputError as error:
                raise InputError(*(f'"{variant.name}" cannot run: {each}' for each in error.problems)) from None

    def describe(self, least: int, most: int, variants: Iterable[Variant] = ()) -> str:
        """What `--dry-run` prints for so many draws, once the variants are seen to load."""
        self.check(variants)
        suite, cases = self.setup.suite, self.setup.cases
        costs = [usd for entry in (suite.baseline.cases.values() if suite.baseline else ()) for usd in entry.cost_usd]
        known = [usd for usd in costs if usd is not None]
        price = f"; one cost {amount(fmean(known), COST)} at the baseline" if known and most else ""
        judged = fmean(len(case.judge_names) for case in cases) if self.setup.judge_names else 0
        caps = {"run.max_usd": self._budget.max_usd, "run.max_calls": self._budget.max_calls}
        lines = [
            f"Dry run of {counted(len(cases), 'case')}: no call was made.",
            *self.caveats,
            *(finding.text for finding in self.findings),
            f"Draws:       {least:,} to {most:,}{price}" if most else "Draws:       0",
            f"Judge calls: about {judged:.2g} a draw" if judged else "Judge calls: 0",
            f"Spend cap:   {', '.join(f'{key} = {cap:g}' for key, cap in caps.items() if cap) or 'none'}",
        ]
        return redacted("\n".join(lines))

    def run(self, steps: Callable[[], Awaitable[object]]) -> None:
        """Take the steps, and then stop every variant. If the steps end early, `findings` says why.

        Raises:
            InputError: If they failed before any draw, which leaves nothing to report.
        """

        async def closing_steps() -> None:
            async with AsyncExitStack() as stack:
                stack.push_async_callback(self._close, keep=0)
                await steps()

        try:
            run_sync(closing_steps())
        except SpendCapReached as error:  # What was drawn is still an answer, if a less certain one.
            self.findings += [replace(each, level="warning") for each in findings_for(error)]
        except BaseException as error:
            self.findings += findings_for(error)
        for name, runner in self._runners.items():
            runner.log.save(run := runner.log.close())
            for finding in run.findings:
                if finding.level != "note" and finding.message not in [each.message for each in self.findings]:
                    self.findings.append(replace(finding, level="warning"))
            if lost := [draw for draw in run.draws if draw.unavailable]:
                message = f'"{name}" lost {counted(len(lost), "draw")} to an outage: {lost[-1].error}'
                self.findings.append(Finding(code="draws_lost", level="warning", message=message))
            if errors := [score for score in run.scores if score.status == "error"]:
                message = f'"{name}" lacks {counted(len(errors), "score")}: {errors[-1].evaluator}: {errors[-1].reason}'
                self.findings.append(Finding(code="scores_missing", level="warning", message=message))
        if not any(runner.log.draws for runner in self._runners.values()):
            raise_problems([finding.text for finding in self.findings if finding.level == "error"])

    async def draw(self, variant: Variant, counts: Mapping[str, int], first: Counter[str] | None = None) -> list[Drawn]:
        """Draw each of these cases so many times more, and give those draws. A variant that does not run gives none.

        `first` is the number of each case's next draw, if it does not follow the variant's own last.
        """
        if not (runner := await self.start(variant)):
            return []
        self._forget_earlier_run()
        made = first or Counter(draw.case_id for draw in runner.log.draws)
        wanted = [(self._cases[case], made[case] + index) for case, count in counts.items() for index in range(count)]
        await runner.draw_each(wanted, label=variant.name)
        return [each for each in self.drawn(variant) if each.draw.draw >= made[each.draw.case_id]]

    async def start(self, variant: Variant) -> Runner | None:
        """Start the variant unless it is running, which calls nothing. A saved run is scored here instead."""
        name = variant.name
        if name in self.not_running:
            return None
        if name in self._open:
            self._open[name] = self._open.pop(name)
            return self._runners[name]
        await self._close(keep=MOST_OPEN - 1)
        async with AsyncExitStack() as stack:
            try:
                setup = stack.enter_context(set_up(variant, self.setup, self._doubt))
            except InputError as error:
                self.not_running[name] = error.problems[0]
                return None
            if _takes_a_fixed_place(setup):
                await self._close(keep=0)
            runner = self._runner(variant, setup)
            try:
                await stack.enter_async_context(runner.connected())
            except (InputError, Unavailable) as error:
                self.not_running[name] = findings_for(error)[0].message
                return None
            self._open[name] = stack.pop_all()
        if variant.saved:
            self._forget_earlier_run()
            await _score_again(runner, variant.saved)
        return runner

    def drawn(self, variant: Variant) -> list[Drawn]:
        """All of the variant's draws so far, in the order of the cases."""
        run = self.run_of(variant)
        if not run.draws:
            return []
        scores = RunScores(replace(run, findings=[]), rules_of_run(run, None, self.setup.suite.settings.policy))
        found = outcomes_of(scores.table, scores.rules)

        def outcome(row: int) -> Outcome:
            if not scores.answered[row]:
                return "lost" if scores.unavailable[row] else "crash"
            return "fail" if found.failed[row] else "unscored" if found.unknown[row] else "pass"

        return [Drawn(draw, outcome(row), bool(found.violated[row])) for row, draw in enumerate(scores.draws)]

    def run_of(self, variant: Variant) -> Run:
        """The variant's draws, scores and cost."""
        return self._runners[variant.name].log.run() if variant.name in self._runners else Run()

    def traces(self, variant: Variant) -> Iterable[Trace]:
        return self._runners[variant.name].log.traces() if self.run_of(variant).draws else ()

    @property
    def caveats(self) -> list[str]:
        return caveats(self.setup.run.info)

    @property
    def cost(self) -> Cost:
        """What all the variants cost together, reused draws included."""
        costs = [runner.log.run().cost for runner in self._runners.values()]
        calls = {f"{part}_calls": [getattr(cost, f"{part}_calls") for cost in costs] for part in _PARTS}
        usd = {
            f"{part}_usd": total([getattr(cost, f"{part}_usd") for cost in costs if getattr(cost, f"{part}_calls")])
            for part in _PARTS
        }
        return replace(Cost(), **{name: sum(counts) for name, counts in calls.items()}, **usd)

    def save(self, result: T, to_html: Callable[[T], str] | None) -> T:
        """Write COMMAND.json, and report.html with `to_html` as its body. It gives the result without its secrets."""
        result = redacted(result)
        self._forget_earlier_run()
        if to_html:
            style = static("evalkit.css") + static("report.css")
            page = render("variants/templates/page.html", title=self._command, style=style, body=to_html(result))
            write_atomic(self.folder / REPORT, page)
        write_document(self.folder / f"{self._command}.json", result)
        return result

    def _runner(self, variant: Variant, setup: RunSetup) -> Runner:
        """A variant that is started again keeps its log."""
        if variant.name not in self._runners:
            slug = re.sub(r"[^\w-]+", "-", variant.name, flags=re.ASCII).strip("-")[:40] or "working-tree"
            folder = RunFolder(self.folder / DRAWS_FOLDER / f"{slug}-{fingerprint(ascii(variant.name))[:6]}")
            self._stack.enter_context(folder.claimed(self._command))
            self._runners[variant.name] = Runner(setup, folder, self._command, budget=self._budget)
        self._runners[variant.name].setup = setup
        return self._runners[variant.name]

    async def _close(self, *, keep: int) -> None:
        async with AsyncExitStack() as stack:  # Each is torn down even if another's teardown fails.
            for name in list(self._open)[: max(len(self._open) - keep, 0)]:
                stack.push_async_exit(self._open.pop(name))

    def _forget_earlier_run(self) -> None:
        """It stays until this run is about to draw, and no longer, or a later --resume would mix their draws."""
        if not self._has_earlier_run:
            return
        self._has_earlier_run = False
        for name in (f"{self._command}.json", REPORT):
            (self.folder / name).unlink(missing_ok=True)
        for folder in () if self.setup.options.resume else _variant_folders(self.folder):
            if folder.command() == self._command:
                folder.forget_run()

    def _doubt(self, reason: str) -> None:
        message = f"A copy of the repository may share code with the working tree: {reason}."
        if (finding := Finding(code="copy_in_doubt", level="warning", message=message)) not in self.findings:
            self.findings.append(finding)


_PARTS = ("agent", "judge", "user")


def exit_code(findings: Sequence[Finding]) -> int:
    """An experiment decides nothing about a change, so it fails only if it could not run."""
    return 2 if any(finding.level == "error" for finding in findings) else 0


def _variant_folders(folder: Path) -> list[RunFolder]:
    return [RunFolder(path.parent) for path in folder.glob(f"{DRAWS_FOLDER}/*/run.json")]


def _takes_a_fixed_place(setup: RunSetup) -> bool:
    """Two such agents at once would answer for each other."""
    agent = setup.suite.settings.agent
    if not (agent and setup.agent):
        return False
    has_fixed_spans = bool(agent.spans and (agent.spans.port or agent.spans.file))
    return has_fixed_spans or (agent.has_lifecycle and "{port}" not in repr(agent))


async def _score_again(runner: Runner, saved: Path) -> None:
    """Today's checks run on a saved run's traces. A judge is paid only where the run lacks that same judge's score."""
    run, judge = RunFolder(saved).read_run().run, runner.setup.run.info.judge
    before = run.info.judge.fingerprints if run.info.judge else {}
    same = {name for name, mark in (judge.fingerprints if judge else {}).items() if before.get(name) == mark}
    runner.check_recording()
    runner.log.reuse(score for score in run.scores if score.evaluator in same and score.status == "scored")
    await runner.judge_recording()
