"""The cells of judge_noise.ipynb that take input. Headless, they load no widget."""

from typing import TYPE_CHECKING

from evalkit.agents.terminal import is_headless
from evalkit.integrations.jupyter.notebook import find_suite
from evalkit.noise.views import NoiseStudy

if TYPE_CHECKING:
    import ipywidgets as w

    from evalkit.noise.page import StudyPage


def margins(study: NoiseStudy) -> "w.Widget | None":
    """The buttons that measure a new study, and that save the margins which `study` proposes."""
    return None if is_headless() else _page_of(study).actions


def labels(study: NoiseStudy) -> "w.Widget | None":
    """The labeller for the traces of `study`, or headless the agreement with the labels that there are."""
    if is_headless():
        study.show_agreement()
        return None
    return _page_of(study).labeller.widget


def _page_of(study: NoiseStudy) -> "StudyPage":
    from evalkit.noise.page import StudyPage, page_for

    if isinstance(study, StudyPage):
        return study
    return page_for(study.suite.folder, study.path.parent) if study.suite else page_for(find_suite(None), None)
