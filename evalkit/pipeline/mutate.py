"""`mutate` finds which rules of a prompt or an AGENTS.md file the suite protects."""

from pathlib import Path

from evalkit.records.wording import counted
from evalkit.running.setup import RunOptions
from evalkit.variants.experiment import experiment
from evalkit.variants.mutation import PROBE_DRAWS, Mutation, Mutator, RulesFile
from evalkit.variants.mutation_views import mutation_html
from evalkit.variants.screening import FIRST_DRAWS, INTACT, default_draws


def mutate(options: RunOptions, path: Path, *, max_draws: int | None = None, report: bool = True) -> Mutation:
    """Delete the file's rules in copies of the working tree, and write `mutate.json`.

    Args:
        options: The suite, and how to run it.
        path: The file, from the working directory or else from the suite's folder.
        max_draws: The most draws of the search. By default rules times cases, counting at least 40 and 20.
        report: Also write `report.html`.
    """
    file = _file(options, path)
    with experiment(options, "mutate") as trial:
        max_draws = max_draws or default_draws(len(file.spans), len(trial.setup.cases))
        return trial.save(Mutator(trial, file, max_draws).run(), mutation_html if report else None)


def describe(options: RunOptions, path: Path, *, max_draws: int | None = None) -> str:
    """The calls that `mutate` would make."""
    file = _file(options, path)
    with experiment(options, "mutate", dry_run=True) as trial:
        rules, cases = len(file.spans), len(trial.setup.cases)
        most = max_draws or default_draws(rules, cases)
        plan = trial.describe(min(FIRST_DRAWS * cases, most), most + PROBE_DRAWS, [file.variant(INTACT)])
        return f"{plan}\nFile:        {counted(rules, 'rule')} in {file.path.name}"


def _file(options: RunOptions, path: Path) -> RulesFile:
    in_suite = Path(options.name) / path
    return RulesFile(in_suite if in_suite.exists() and not path.exists() else path)
