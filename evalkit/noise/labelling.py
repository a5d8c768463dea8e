"""Going through a study's traces one by one, to label them."""

import re
from typing import Literal

from evalkit.noise.agreement import study_agreement
from evalkit.noise.labels import add_label, labels_path
from evalkit.noise.records import Agreement, Label, StudiedTrace
from evalkit.noise.study import NoiseStudy
from evalkit.records.case import RUBRIC_JUDGE
from evalkit.scoring.judges.prompt import read_rubric, rubric_files

_WRAPPED_LINE = re.compile(r"\n(?=[a-z])")


class Labelling:
    """Each label goes to the suite's file at once. With no suite, as for the shipped recording, they are not kept."""

    def __init__(self, study: NoiseStudy) -> None:
        self.study = study
        self.labels = study.labels
        self.judges = [name for name in study.study.judges if self._traces_of(name)]

    def choose(self, judge: str) -> None:
        self.judge, self.traces, self.place = judge, self._traces_of(judge), 0
        self._go_to_unlabelled()

    @property
    def trace(self) -> StudiedTrace:
        return self.traces[self.place]

    @property
    def given(self) -> dict[str | None, Label]:
        """The chosen judge's labels, by trace."""
        ids = {each.id for each in self.traces}
        return {label.trace: label for label in self.labels if label.judge == self.judge and label.trace in ids}

    @property
    def agreement(self) -> dict[str, Agreement]:
        return study_agreement(self.study.study, self.labels)

    def criteria(self) -> dict[str, str]:
        """What the judge is told to look for. A label must answer the same question."""
        suite = self.study.suite
        path = rubric_files(suite.folder if suite else self.study.path.parent).get(self.judge)
        case = next((case for case in suite.cases if case.id == self.trace.trace.case_id), None) if suite else None
        texts = {
            "The judge's rubric": path and _WRAPPED_LINE.sub(" ", read_rubric(path)),
            "The case's rubric": case and self.judge == RUBRIC_JUDGE and case.rubric,
            "Reference answer": case and case.reference,
        }
        return {title: text for title, text in texts.items() if text}

    def move(self, by: int) -> None:
        self.place = (self.place + by) % len(self.traces)

    def label(self, word: Literal["pass", "fail"], note: str = "") -> None:
        label = Label(
            trace=self.trace.id, case_id=self.trace.trace.case_id or None, judge=self.judge, label=word, note=note
        )
        if self.study.suite:
            add_label(labels_path(self.study.suite), label)
            self.labels = self.study.labels
        else:
            self.labels = [*(each for each in self.labels if each.key != label.key), label]
        self._go_to_unlabelled()

    def _traces_of(self, judge: str) -> list[StudiedTrace]:
        """In the order of their hashes, since the study's own order has the passing ones first."""
        distinct = {each.id: each for each in self.study.study.traces if each.scores.get(judge)}
        return [distinct[key] for key in sorted(distinct)]

    def _go_to_unlabelled(self) -> None:
        given, onward = self.given, [*range(self.place, len(self.traces)), *range(self.place)]
        self.place = next((place for place in onward if self.traces[place].id not in given), self.place)
