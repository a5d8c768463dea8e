import json

import pytest

from evalkit.headless import execute_notebook
from evalkit.integrations.jupyter.notebook import require_known_parameters
from evalkit.records.errors import EvalkitError, InputError
from tests.fakes.notebooks import code_cell, notebook_text

PARAMETERS = code_cell("suite = None\nout = None\nref = None", "parameters")


def test_parameters_keep_their_types_and_widgets_leave_no_trace(tmp_path):
    widget = code_cell("import ipywidgets\nipywidgets.IntSlider()")
    (tmp_path / "study.ipynb").write_text(notebook_text([PARAMETERS, code_cell("f'<b>{ref}</b>'"), widget]))
    execute_notebook("study", command="noise", suite=tmp_path, out=tmp_path / "out", parameters={"ref": "0071234"})
    report = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;0071234&lt;/b&gt;" in report
    assert "IntSlider" not in report
    assert "widgets" not in json.loads((tmp_path / "out" / "study.ipynb").read_text())["metadata"]


def test_failing_cell_raises_after_both_files_are_written(tmp_path):
    (tmp_path / "study.ipynb").write_text(notebook_text([PARAMETERS, code_cell("{}['<key>']")]))
    with pytest.raises(EvalkitError, match="KeyError"):
        execute_notebook("study", command="noise", suite=tmp_path, out=tmp_path / "out", parameters={})
    assert "&lt;key&gt;" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "KeyError" in (tmp_path / "out" / "study.ipynb").read_text()


def test_executed_notebook_never_replaces_its_source(tmp_path):
    (tmp_path / "study.ipynb").write_text(notebook_text([PARAMETERS]))
    with pytest.raises(InputError, match="choose another --out"):
        execute_notebook("study", command="noise", suite=tmp_path, out=tmp_path, parameters={})


def test_a_key_passed_as_a_parameter_is_in_neither_the_cell_nor_the_metadata(tmp_path):
    (tmp_path / "study.ipynb").write_text(notebook_text([PARAMETERS, code_cell("ref")]))
    execute_notebook(
        "study", command="noise", suite=tmp_path, out=tmp_path / "out", parameters={"ref": "ghp_" + "a1" * 18}
    )
    for name in ("study.ipynb", "report.html"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert ("[REDACTED]" in text, "a1a1a1" in text) == (True, False)


def test_a_secret_that_only_the_suite_names_is_in_neither_the_notebook_nor_the_report(tmp_path):
    (tmp_path / ".env").write_text("SHOP_KEY=quince<medlar\n")
    cells = [code_cell("suite = None\nout = None", "parameters"), code_cell("open(suite + '/.env').read()")]
    (tmp_path / "study.ipynb").write_text(notebook_text(cells))
    execute_notebook("study", command="noise", suite=tmp_path, out=tmp_path / "out", parameters={})
    for name in ("study.ipynb", "report.html"):
        assert "SHOP_KEY=[REDACTED]" in (tmp_path / "out" / name).read_text()


def test_a_parameter_with_a_secret_name_is_refused_with_advice():
    with pytest.raises(InputError, match=r"environment variable.*output notebook"):
        require_known_parameters(["api_key"], "suite = None", place="gate.ipynb")
