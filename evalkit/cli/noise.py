"""`evalkit noise` measures how much a judge varies."""

from pathlib import Path

import click

from evalkit.cli import say
from evalkit.noise.measure import DEFAULT_REPEATS, NOTEBOOK, measure_noise
from evalkit.noise.study import STUDY_FILE, study_path
from evalkit.store.run_folder import REPORT, require_replaceable


@click.command("noise")
@click.argument("suite", type=click.Path(path_type=Path), default=".")
@click.option(
    "--traces",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE",
    help="Score these, not the frozen traces. May be repeated.",
)
@click.option("--repeats", default=DEFAULT_REPEATS, show_default=True, help="How often each trace is scored.")
@click.option("--out", type=click.Path(path_type=Path, file_okay=False), help="[default: SUITE/.evalkit/noise]")
@click.option("--no-report", is_flag=True, help="Write noise.json without the notebook and report.html.")
def command(suite: Path, traces: tuple[Path, ...], repeats: int, out: Path | None, no_report: bool) -> None:
    """Measure how much the judges of SUITE vary on the same traces, and propose margins."""
    if not no_report:
        require_replaceable(study_path(suite, out).parent, "noise", [REPORT, f"{NOTEBOOK}.ipynb"])
    study = measure_noise(suite, traces=traces, repeats=repeats, out=out)
    try:
        if not no_report and study.path.name == STUDY_FILE:
            from evalkit.headless import execute_notebook

            execute_notebook(
                NOTEBOOK, command="noise", suite=suite.absolute(), out=study.path.parent, parameters={"measure": False}
            )
    finally:
        say(repr(study))
    raise SystemExit(study.exit_code)
