"""These are the cells of judge_noise.ipynb that take input. Headless, they load no widget."""

from typing import TYPE_CHECKING

from evalkit.agents.terminal import is_headless
from evalkit.noise.views import NoiseStudy
from evalkit.store.settings import SETTINGS_FILE

if TYPE_CHECKING:
    import ipywidgets as w


def margins(study: NoiseStudy) -> "w.Widget | None":
    """A button that saves the margins that `study` proposes. The example study gets none."""
    if is_headless() or study.suite is None:
        return None
    from evalkit.tuning.settings_edits import PolicyEdit, with_rule
    from evalkit.views.widgets import SaveBar, panel

    edit = PolicyEdit(study.suite.folder / SETTINGS_FILE)
    for name, noise in study.saved.judges.items():
        if noise.margin is not None:
            edit.policy = with_rule(edit.policy, name, margin=noise.margin)
    bar = SaveBar(edit, lambda: bar.refresh(), label="Apply the proposed margins")
    bar.refresh()
    return panel(bar.widget)


def labels(study: NoiseStudy) -> "w.Widget | None":
    """The labeller for the traces of `study`, or headless the agreement with the labels that there are."""
    if is_headless() or not any(noise.scored for noise in study.saved.judges.values()):
        study.show_agreement()
        return None
    from evalkit.noise.labeller import Labeller, Labelling

    return Labeller(Labelling(study)).widget
