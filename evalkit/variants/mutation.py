"""The rules of a file, deleted in real draws, and the record that `mutate.json` holds."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from evalkit.agents.fingerprint import agent_words, digest
from evalkit.agents.reach import Code
from evalkit.records.base import Record, fingerprint
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import Rule, reaches
from evalkit.records.run import Cost, Finding
from evalkit.records.settings import Suite
from evalkit.records.wording import because, counted, listed
from evalkit.store.files import read_text
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import RUBRICS_FOLDER
from evalkit.variants.experiment import Experiment
from evalkit.variants.rules import split_rules, without
from evalkit.variants.screening import INTACT, CaseTally, Deleted, Outcome, Screening
from evalkit.variants.variant import Variant

MISSED_MEANS = "A missed rule may be untested, or may be doing nothing."

_WORD = "quokka-4172"
_ASKS_FOR_THE_WORD = f"\n\nEnd every reply with the word {_WORD}.\n"
_PROBES = 3
PROBE_DRAWS = 2 * _PROBES


class RuleEvidence(Record, frozen=True, kw_only=True):
    """The passes and draws of a case with the whole file, and with one rule deleted."""

    case_id: str
    kept: tuple[int, int]
    deleted: tuple[int, int]


class MarkedRule(Record, frozen=True, kw_only=True, omit_defaults=False):
    """A rule, and whether the suite would notice its deletion.

    Attributes:
        line: Where it starts, from 1.
        cases: The cases that were shown to fail without it. There may be more.
        reason: Why it is unclear, if it is.
        before: The file's text between the previous rule and this one.
    """

    line: int
    text: str
    outcome: Outcome
    cases: list[str]
    evidence: list[RuleEvidence] = []
    reason: str = ""
    before: str = ""


class Mutation(Record, frozen=True, kw_only=True, omit_defaults=False):
    """The content of `mutate.json`.

    Attributes:
        file: Its path from the suite's folder.
        ending: The file's text after the last rule.
        cases: The fingerprint of each of the suite's cases.
        sources: The digest of each file that the marks rest on, by its path from the suite's folder.
    """

    file: str
    conclusion: str
    rules: list[MarkedRule]
    ending: str
    cases: dict[str, str]
    sources: dict[str, str]
    draws: int
    cost: Cost
    caveats: list[str]
    findings: list[Finding]

    def changes(self, folder: Path, cases: Sequence[Case]) -> list[str]:
        """What is no longer as it was when the rules were marked."""
        files = [name for name, mark in self.sources.items() if digest(folder / name) != mark]
        return files + ["the cases"] * (self.cases != {case.id: case.fingerprint for case in cases})


class RulesFile:
    """A prompt or an AGENTS.md file as it was when it was read. A link stands for the file that it leads to."""

    def __init__(self, path: Path) -> None:
        read_text(path)  # For its errors. The text that is kept has the file's own line endings.
        self.path = path.resolve()
        self.text = self.path.read_bytes().decode()
        self.spans = split_rules(self.text)
        if not self.spans:
            raise InputError(f"{path}: it has no rules; name a file with list items or sentences")

    def rule(self, index: int) -> str:
        return self.text[slice(*self.spans[index])].replace("\r\n", "\n")

    def line(self, index: int) -> int:
        return self.text.count("\n", 0, self.spans[index].start) + 1

    def variant(self, deleted: Deleted) -> Variant:
        """The whole file is drawn from a copy too, so that the two sides differ in nothing else."""
        group = f"{counted(len(deleted), 'rule')} ({fingerprint(sorted(deleted))[:10]})"
        name = f"without {group}" if deleted else "the whole file"
        return Variant(name=name, files={self.path: without(self.text, map(self.spans.__getitem__, deleted)).encode()})


class Drawer:
    """What draws cases with rules deleted. Its first draws must be of the whole file.

    A case's draws are numbered across all variants, so an agent that is seeded by its draw does not repeat one slip.
    """

    def __init__(self, trial: Experiment, file: RulesFile) -> None:
        self._trial, self._file = trial, file
        self.made: Counter[str] = Counter()
        self.last_errors: dict[str, str] = {}
        self._lowest: dict[tuple[str, str], float] | None = None  # of the first draws, by case and judge

    async def __call__(self, deleted: Deleted, counts: Mapping[str, int]) -> dict[str, CaseTally]:
        variant = self._file.variant(deleted)
        tallies = await self.draw(variant, counts)
        if not deleted and variant.name in self._trial.not_running:
            raise InputError(because("The agent cannot run from a copy", self._trial.not_running[variant.name]))
        return tallies

    async def draw(self, variant: Variant, counts: Mapping[str, int]) -> dict[str, CaseTally]:
        drawn = await self._trial.draw(variant, counts, first=self.made)
        if variant.name in self._trial.not_running:
            self.last_errors[variant.name] = self._trial.not_running[variant.name]
            return {case: CaseTally(crashes=count) for case, count in counts.items()}
        self.made.update(counts)
        if errors := [each.draw.error for each in drawn if each.draw.error]:
            self.last_errors[variant.name] = errors[-1]
        fallen = self._fallen(variant)
        found = Counter(
            (draw.case_id, "fail" if (draw.case_id, draw.draw) in fallen else outcome) for draw, outcome, _ in drawn
        )
        return {case: CaseTally(found[case, "pass"], found[case, "fail"], found[case, "crash"]) for case in counts}

    def _fallen(self, variant: Variant) -> set[tuple[str, int]]:
        """The draws that a judge scored so far below the case's first ones that a gate would block on such scores."""
        scores = [
            each for each in self._trial.run_of(variant).scores if each.evaluator in self._trial.setup.judge_names
        ]
        values = [((each.case_id, each.evaluator), each.draw, each.value) for each in scores if each.value is not None]
        if self._lowest is None:
            self._lowest = {key: value for key, _, value in sorted(values, key=lambda each: -each[2])}
        policy = self._trial.setup.suite.settings.policy
        return {
            (key[0], draw)
            for key, draw, value in values
            if key in self._lowest and _is_a_fall(self._lowest[key], value, policy.rule(key[1]))
        }


def _is_a_fall(before: float, after: float, rule: Rule) -> bool:
    is_past_delta = rule.delta is not None and not reaches(after, before - rule.delta)
    is_past_floor = rule.floor is not None and reaches(before, rule.floor) and not reaches(after, rule.floor)
    return rule.on_miss != "warn" and before - after > rule.margin and (is_past_delta or is_past_floor)


class Mutator:
    """This marks the rules of one file, and says why it could not where it could not."""

    def __init__(self, trial: Experiment, file: RulesFile, max_draws: int) -> None:
        self._trial, self._file, self._drawer = trial, file, Drawer(trial, file)
        self._search = Screening(len(file.spans), [case.id for case in trial.setup.cases], self._drawer, max_draws)
        self._is_read: bool | None = None

    def run(self) -> Mutation:
        trial, file, suite = self._trial, self._file, self._trial.setup.suite
        sources = sources_of(file, suite)
        trial.run(self._steps)
        rules = [self._marked(index) for index in range(len(file.spans))]
        counts = Counter(rule.outcome for rule in rules)
        rest = [f"{counts[outcome]:,} {outcome}" for outcome in ("missed", "unclear") if counts[outcome]]
        opening = f"The suite protects {counts['caught']:,} of {counted(len(rules), 'rule')} in {file.path.name}"
        if counts["unclear"] == len(rules):
            opening, rest = f"No rule of {file.path.name} could be marked", []
        return Mutation(
            file=next(iter(sources)),
            conclusion=f"{opening}{': ' * bool(rest)}{listed(rest)}. {MISSED_MEANS * bool(counts['missed'])}".strip(),
            rules=rules,
            ending=file.text[file.spans[-1].end :],
            cases={case.id: case.fingerprint for case in suite.cases},
            sources=sources,
            draws=self._drawer.made.total(),
            cost=trial.cost,
            caveats=trial.caveats,
            findings=[*trial.findings, *self._findings()],
        )

    async def _steps(self) -> None:
        await self._search.run()
        if not self._has_effect and "missed" in map(self._search.outcome, range(len(self._file.spans))):
            self._is_read = await self._probe()

    @property
    def _has_effect(self) -> bool:
        return any(case.needs or case.crashes_without for case in self._search.cases.values())

    async def _probe(self) -> bool:
        """Whether the agent reads the file: it then says a word that the file asks for, or cannot do without it."""
        file, usable = self._file, self._search.usable
        case = min(usable, key=lambda case: sum(each.fails + each.crashes for each in usable[case].seen.values()))
        asking = Variant(name="with a word to say", files={file.path: (file.text + _ASKS_FOR_THE_WORD).encode()})
        for variant in (asking, Variant(name="without the file", files={file.path: None})):
            tally = (await self._drawer.draw(variant, {case: _PROBES}))[case]
            says_it = any(_WORD in repr(trace) for trace in self._trial.traces(variant))
            if says_it or tally.fails + tally.crashes == _PROBES:
                return True
        return False

    def _marked(self, index: int) -> MarkedRule:
        file, search = self._file, self._search
        outcome = search.outcome(index)
        if outcome == "missed" and not (self._has_effect or self._is_read):
            outcome = "unclear"
        evidence = []
        for case in search.catching(index):
            kept, deleted = search.cases[case].seen[INTACT], search.cases[case].alone(index)
            evidence.append(RuleEvidence(case_id=case, kept=kept.out_of, deleted=deleted.out_of))
        return MarkedRule(
            line=file.line(index),
            text=file.rule(index),
            outcome=outcome,
            cases=search.catching(index),
            evidence=evidence,
            reason=self._why_unclear(index) if outcome == "unclear" else "",
            before=file.text[file.spans[index - 1].end if index else 0 : file.spans[index].start],
        )

    def _why_unclear(self, index: int) -> str:
        search = self._search
        if any(index in case.crashes_without for case in search.cases.values()):
            error = self._drawer.last_errors.get(self._file.variant(frozenset([index])).name)
            return because("The agent does not run without it", error)
        if doubted := search.in_doubt(index):
            return f"There is too little evidence from {listed(doubted, 3)}."
        return "Nothing shows that the agent reads this file." if search.usable else "Every case fails anyway."

    def _findings(self) -> Iterator[Finding]:
        search, setup = self._search, self._trial.setup
        if failing := [case for case in search.cases if case not in search.usable]:
            message = f"Left out, for failing most draws even with the whole file: {listed(failing)}."
            remedy = "Once fixed, such a case may protect a rule that is marked as missed."
            yield Finding(code="fails_anyway", level="warning", message=message, remedy=remedy, case_ids=failing)
        has_scores = any(case.seen[INTACT].passes or case.seen[INTACT].fails for case in search.cases.values())
        if not (has_scores or search.is_out_of_draws or "spend_cap" in [each.code for each in self._trial.findings]):
            error = self._drawer.last_errors.get(self._file.variant(INTACT).name)
            yield Finding(code="no_scores", level="error", message=because("No draw gave a score", error))
        if self._is_read is False:
            yield Finding(
                code="file_not_read",
                level="warning",
                message=f"The agent behaved the same when {self._file.path.name} was changed, and when it was removed.",
                remedy="Check that it reads this file, from its copy of the repository and not by an absolute path.",
            )
        if search.is_out_of_draws and "unclear" in map(search.outcome, range(len(self._file.spans))):
            message, remedy = "The search ran out of draws.", "To go on, add --resume and a larger --max-draws."
            yield Finding(code="out_of_draws", level="warning", message=message, remedy=remedy)
        left_out = [counted(count, "case")] if (count := len(setup.suite.cases) - len(setup.cases)) else []
        if left_out := left_out + ["the judges"] * setup.options.no_judges:
            message = f"This run left out {listed(left_out)}, which may protect a rule that is marked as missed."
            yield Finding(code="part_of_suite", level="note", message=message)


def sources_of(file: RulesFile, suite: Suite) -> dict[str, str]:
    """The digests of the file, which comes first, and of the settings and the code that draws of it rest on."""
    folder, agent = suite.folder.resolve(), suite.settings.agent
    code = [module.path for module in Code(folder).reach(*agent_words(agent)).modules] if agent else []
    own = [folder / SETTINGS_FILE, *folder.glob("*.py"), *folder.glob(f"{RUBRICS_FOLDER}/*.md")]
    return {os.path.relpath(path, folder): digest(path) for path in [file.path, *sorted({*own, *code})]}
