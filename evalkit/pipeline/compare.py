"""`compare` says which of several variants of the agent is better, and at what price."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from evalkit.agents.fingerprint import modified_at, snapshot
from evalkit.leakage.signs import cases_to_run
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.run import Finding
from evalkit.records.settings import AgentSettings
from evalkit.records.wording import counted, listed
from evalkit.running.setup import RunOptions, chosen
from evalkit.store.documents import read_document
from evalkit.store.redaction import redacting
from evalkit.store.run_folder import RunFolder
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import read_suite
from evalkit.variants.comparison import Comparison, compared
from evalkit.variants.experiment import DRAWS_FOLDER, Experiment, experiment
from evalkit.variants.pairs import DRAWS_A_CASE, MARGIN
from evalkit.variants.variant import Variant, named_variant
from evalkit.variants.views import comparison_html
from evalkit.views.html import styled

MOST_VARIANTS = 6


def compare(
    options: RunOptions, names: Sequence[str], *, margin: float = MARGIN, draws: int = DRAWS_A_CASE, report: bool = True
) -> Comparison:
    """Compare variants, and write `compare.json`.

    Args:
        options: The suite, and how to run it.
        names: Two to six, each a `[variants.NAME]`, a git ref, the folder of a saved run, or `.`.
        margin: The largest difference in score that counts as the same.
        draws: The most draws of a variant, as an average for each case.
        report: Also write `report.html`.
    """
    with _experiment(options, names) as (trial, variants):
        result = compared(trial, variants, margin=margin, draws=draws)
        return trial.save(result, comparison_html if report else None)


def describe(options: RunOptions, names: Sequence[str], *, draws: int = DRAWS_A_CASE) -> str:
    """The calls that `compare` would make."""
    with _experiment(options, names, dry_run=True) as (trial, variants):
        least = len(trial.setup.cases) * sum(not variant.saved for variant in variants)
        return trial.describe(least, least * draws, variants)


def last_comparison(options: RunOptions) -> Comparison | None:
    path = options.folder("compare").path / "compare.json"
    return read_document(path, Comparison) if path.exists() else None


def last_comparison_html(options: RunOptions) -> str:
    """The comparison that the folder holds, with a warning if files were edited since it began."""
    if not (result := last_comparison(options)):
        return styled('<p class="ek-quiet">There is no comparison here yet.</p>')
    suite, began = read_suite(options.name), datetime.fromisoformat(result.started).timestamp()
    files = snapshot(suite.settings.agent or AgentSettings(), suite.folder)
    ended = modified_at(options.folder("compare").path / "compare.json")
    own = [*files.tracked, SETTINGS_FILE, suite.settings.cases]
    # An untracked file that changed while it ran was most likely written by the agent.
    edited = [name for name in own if modified_at(suite.folder / name) > min(began + 1, ended)]
    edited += [name for name in files.untracked if modified_at(suite.folder / name) > ended]
    if edited:
        caveat = f"This may be out of date: {listed(edited, 3)} changed since."
        result = replace(result, caveats=[caveat, *result.caveats])
    return comparison_html(result)


@contextmanager
def _experiment(
    options: RunOptions, names: Sequence[str], *, dry_run: bool = False
) -> Iterator[tuple[Experiment, list[Variant]]]:
    if not 2 <= len(names) <= MOST_VARIANTS:
        raise InputError(f"name 2 to {MOST_VARIANTS} variants to compare, not {len(names)}")
    if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(f"{listed(twice)} is named twice; name each variant once")
    with redacting(options.name):
        suite = read_suite(options.name)
        variants = [named_variant(name, suite) for name in names]
        cases = wanted = chosen(cases_to_run(suite, options.tier), options.cases)
        for saved in filter(None, (variant.saved for variant in variants)):
            cases = _drawn_in(saved, cases, options.folder("compare").path)
    live = not all(variant.saved for variant in variants)
    with experiment(options, "compare", dry_run=dry_run, suite=suite, cases=cases, live=live) as trial:
        if left_out := [case.id for case in wanted if case not in cases]:
            message = f"A saved run lacks {counted(len(left_out), 'case')} as written today, so no variant is compared"
            message += f" on {listed(left_out)}."
            trial.findings.append(Finding(code="cases_left_out", level="warning", message=message, case_ids=left_out))
        yield trial, variants


def _drawn_in(saved: Path, cases: list[Case], out: Path) -> list[Case]:
    if saved.resolve().is_relative_to(out.resolve() / DRAWS_FOLDER):
        raise InputError(f"{saved}: this comparison would write over it; give --out another folder")
    run = RunFolder(saved).read_run().run
    drawn = {draw.case_id for draw in run.draws}
    if kept := [case for case in cases if case.id in drawn and run.fingerprints.get(case.id) == case.fingerprint]:
        return kept
    raise InputError(f"{saved}: this run drew none of the cases to compare as they are written today; run it again")
