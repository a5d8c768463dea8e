"""This module opens the study that judge_noise.ipynb shows."""

from collections.abc import Sequence
from pathlib import Path

from evalkit.agents.terminal import is_headless
from evalkit.noise.measure import measure_noise
from evalkit.noise.study import STUDY_FILE, read_study, study_path
from evalkit.noise.views import NoiseStudy
from evalkit.records.errors import EvalkitError
from evalkit.running.notebook import check_parameters, find_suite, flag_parameter, text_parameter, texts_parameter
from evalkit.store.files import packaged
from evalkit.store.redaction import redacting
from evalkit.store.suite import read_suite

RECORDING = "data/noise"


def open_study(
    suite: str | Path | None = None,
    *,
    traces: str | Sequence[str] = (),
    repeats: int = 10,
    out: str | Path | None = None,
    measure: bool | str | None = None,
) -> NoiseStudy:
    """Measure a new study, or open the suite's last one, or else the example that ships with evalkit.

    Args:
        suite: The suite's folder. None is the suite in the working directory, or else the example.
        traces: Files of traces to score in place of the frozen ones.
        repeats: How often each trace is scored.
        out: The study's folder. None is `.evalkit/noise` in the suite.
        measure: Whether to pay for a new study. If None, only a headless run that names its input does.
    """
    check_parameters()
    folder = find_suite(suite)
    paths = texts_parameter("traces", traces)
    out = None if out is None else text_parameter("out", out)
    is_told_what = suite is not None or out is not None or bool(paths)
    if (is_headless() and is_told_what) if measure is None else flag_parameter("measure", measure):
        with redacting(folder):
            study = measure_noise(folder, traces=paths, repeats=repeats, out=out)
        if is_headless() and study.exit_code:
            raise EvalkitError(repr(study))
        return study
    if (saved := study_path(folder, out)).exists():
        return NoiseStudy(read_study(saved), saved, read_suite(folder))
    recording = packaged(RECORDING) / STUDY_FILE
    return NoiseStudy(read_study(recording), recording, None)
