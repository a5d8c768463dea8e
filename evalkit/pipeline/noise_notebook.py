"""The study that judge_noise.ipynb opens."""

from collections.abc import Sequence
from pathlib import Path

from evalkit.agents.terminal import is_headless
from evalkit.integrations.jupyter.notebook import (
    check_parameters,
    find_suite,
    flag_parameter,
    text_parameter,
    texts_parameter,
)
from evalkit.noise.measure import last_study, measure_noise
from evalkit.noise.views import NoiseStudy
from evalkit.records.errors import EvalkitError
from evalkit.store.redaction import redacting


def open_study(
    suite: str | Path | None = None,
    *,
    traces: str | Sequence[str] = (),
    repeats: int = 10,
    out: str | Path | None = None,
    measure: bool | str | None = None,
) -> NoiseStudy:
    """Open the suite's last study, or else the example that ships with evalkit. Headless, it may measure a new one.

    In JupyterLab this makes no call, and the study that it returns follows the files and the Measure button.

    Args:
        suite: The suite's folder. None is the suite in the working directory, or else the example.
        traces: Files of traces to score in place of the frozen ones.
        repeats: How often each trace is scored.
        out: The study's folder. None is `.evalkit/noise` in the suite.
        measure: Whether a headless run pays for a new study. If None, it does if it names its input.
    """
    check_parameters()
    folder = find_suite(suite)
    paths = texts_parameter("traces", traces)
    out = None if out is None else text_parameter("out", out)
    is_told_what = suite is not None or out is not None or bool(paths)
    measures = is_told_what if measure is None else flag_parameter("measure", measure)
    if not is_headless():
        from evalkit.noise.page import page_for

        page = page_for(folder, out)
        page.use(paths, repeats)
        if measure and measures:
            page.notice.say("Run All makes no calls here, even with measure = True. Press the button.")
        return page
    with redacting(folder):
        study = measure_noise(folder, traces=paths, repeats=repeats, out=out) if measures else last_study(folder, out)
    if measures and study.exit_code:
        raise EvalkitError(repr(study))
    return study
