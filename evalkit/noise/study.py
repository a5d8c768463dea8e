"""A noise study as notebooks, the command and Python users see it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.noise import views
from evalkit.noise.figures import noise_figures
from evalkit.noise.labels import suite_labels
from evalkit.noise.records import Agreement, Label, Study
from evalkit.records.run import Finding
from evalkit.records.settings import Suite
from evalkit.records.verdict import EXIT_CODES, Status, status_of
from evalkit.views.figures import show
from evalkit.views.html import show_html

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class NoiseStudy:
    """`suite` is None for the recording that ships with evalkit, which is not the user's judge."""

    study: Study
    path: Path
    suite: Suite | None

    @property
    def labels(self) -> list[Label]:
        """As the file is now."""
        return suite_labels(self.suite) if self.suite else []

    @property
    def agreement(self) -> dict[str, Agreement]:
        if not (labels := self.labels):
            return {}
        from evalkit.noise.agreement import study_agreement

        return study_agreement(self.study, labels)

    @property
    def findings(self) -> list[Finding]:
        if not (self.suite and (labels := self.labels)):
            return self.study.findings
        from evalkit.noise.agreement import label_findings

        return [*self.study.findings, *label_findings(self.suite, labels, self.agreement)]

    @property
    def status(self) -> Status:
        """`error` if scores are missing, and `inconclusive` if a judge misses its `min_kappa`."""
        return status_of(finding.level for finding in self.findings)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]

    @property
    def judges(self) -> "pd.DataFrame":
        """A row for each judge."""
        return views.judges_table(self.study)

    @property
    def scores(self) -> "pd.DataFrame":
        """A row for each score."""
        return views.scores_table(self.study)

    def show_spread(self) -> None:
        show_html(views.spread_html(self.study))
        for figure in noise_figures(self.study):
            show(figure)

    def show_traces(self) -> None:
        show_html(views.traces_html(self.study))

    def show_agreement(self) -> None:
        show_html(views.agreement_html(self.study, self.agreement))

    def __repr__(self) -> str:
        return views.closing_lines(self.study, self.agreement, self.findings, self.path)

    def _repr_html_(self) -> str:
        return views.summary_html(self.study, self.findings, is_example=self.suite is None)
