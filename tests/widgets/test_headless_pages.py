import json

import papermill
import pytest

from tests.fakes.notebooks import code_cell

HEAVY = "sorted({'ipywidgets', 'anywidget', 'pandas', 'plotly'} & set(__import__('sys').modules))"


@pytest.mark.parametrize(
    ("name", "shown"),
    [("gate", "Distributions"), ("author_cases", "Two tools in order"), ("judge_noise", "Agreement with labels")],
)
def test_under_papermill_a_notebook_shows_static_views_and_loads_no_widget(support, tmp_path, name, shown):
    path = support / f"{name}.ipynb"
    notebook = json.loads(path.read_text())
    notebook["cells"].append(code_cell(f"assert not (loaded := {HEAVY}), loaded"))
    path.write_text(json.dumps(notebook))
    before = {file: file.read_bytes() for file in support.iterdir() if file.is_file()}
    executed = papermill.execute_notebook(path, tmp_path / "out.ipynb", cwd=support, progress_bar=False)
    assert shown in json.dumps([cell.get("outputs") for cell in executed.cells])
    assert all(file.read_bytes() == content for file, content in before.items())
