"""Small notebooks, and edited copies of the packaged ones."""

import json

from evalkit.store.files import packaged


def markdown_cell(source, *tags):
    return {
        "cell_type": "markdown",
        "id": f"cell-{abs(hash(source))}",
        "metadata": {"tags": list(tags)},
        "source": source,
    }


def code_cell(source, *tags):
    return markdown_cell(source, *tags) | {"cell_type": "code", "execution_count": None, "outputs": []}


def notebook_text(cells):
    """Saved with a kernel that exists on nobody else's machine."""
    kernel = {"name": "my-laptop-env", "display_name": "Laptop", "language": "python"}
    return json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}, "cells": cells})


def gate_notebook_text(*, before=None, cells=(), without=()):
    """The gate notebook, with `cells` put before the cell of that id, and the ids in `without` removed."""
    edited = []
    for cell in json.loads((packaged("notebooks") / "gate.ipynb").read_text(encoding="utf-8"))["cells"]:
        edited += cells if cell["id"] == before else []
        edited += [] if cell["id"] in without else [cell]
    return notebook_text(edited)
