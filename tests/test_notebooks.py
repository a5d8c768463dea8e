import ast
import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
LOGIC = (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.comprehension)


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.name)
def notebook(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def statements(cell):
    return ast.parse("".join(cell["source"])).body


def test_the_gate_notebook_is_among_them():
    assert "gate.ipynb" in [path.name for path in NOTEBOOKS]


def test_it_is_committed_clean(notebook):
    assert notebook["metadata"]["kernelspec"]["name"] == "python3"
    assert set(notebook["metadata"]) <= {"kernelspec", "language_info"}
    assert len({cell["id"] for cell in notebook["cells"]}) == len(notebook["cells"])
    assert all(set(cell["metadata"]) <= {"tags"} for cell in notebook["cells"])
    assert all((cell["outputs"], cell["execution_count"]) == ([], None) for cell in code_cells(notebook))


def test_its_first_code_cell_holds_the_parameters_as_plain_literals(notebook):
    first, *later = code_cells(notebook)
    assert "parameters" in first["metadata"]["tags"]
    assert not any("parameters" in cell["metadata"].get("tags", []) for cell in later)
    for statement in statements(first):
        assert isinstance(statement, ast.Assign)
        ast.literal_eval(statement.value)


def test_every_later_cell_is_one_call_and_no_logic(notebook):
    for cell in code_cells(notebook)[1:]:
        work = [each for each in statements(cell) if not isinstance(each, ast.Import | ast.ImportFrom)]
        assert len(work) <= 1, cell["id"]
        for statement in work:
            assert isinstance(statement, ast.Assign | ast.Expr), cell["id"]
            assert not any(isinstance(node, LOGIC) for node in ast.walk(statement)), cell["id"]
        assert "sys.exit" not in "".join(cell["source"])
