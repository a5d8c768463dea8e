import pytest

from evalkit.agents.reach import Code
from evalkit.records.errors import InputError

FILES = {
    "shared.py": '''\
import json
import re
from pathlib import Path

import helpers
from words import *
from package.rules import is_short

BANNED = [word for word in ("darn",)]
BANNED.append("heck")
LIMITS = json.loads((Path(__file__).parent / "limits.json").read_text())
GREETINGS = [word for word in ("hi",)]

def answer(prompt):
    return helpers.greet(prompt) + GREETINGS[0]

def polite(trace):
    """No rude words."""
    from late import slack
    answer = helpers.tidy(trace.output)
    return not re.search("|".join(BANNED + RUDE), answer) and is_short(answer, LIMITS["most"] + slack)

if __name__ == "__main__":
    BANNED = []
''',
    "helpers.py": "def tidy(text):\n    return text.strip()\n\ndef greet(text):\n    return 'hello'\n",
    "words.py": "RUDE = ['oaf']\nKIND = ['dear']\n",
    "late.py": "slack = 1\n",
    "package/__init__.py": "",
    "package/rules.py": "from .size import size\n\ndef is_short(text, most):\n    return size(text) < most\n",
    "package/size.py": "size = len\n",
    "limits.json": '{"most": 80}',
}


def reached(folder, files, reference="shared.py:polite"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    code = Code(folder)
    return code.parts(reference) | {path.name: path.read_text() for path in code.reach(reference).named_files}


def differs(tmp_path, file, old, new):
    assert old in FILES.get(file, "")
    edited = FILES | {file: FILES.get(file, "").replace(old, new)}
    return reached(tmp_path / "before", FILES) != reached(tmp_path / "after", edited)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("shared.py", "return not re", "return True or not re"),
        ("shared.py", '"darn"', '"x"'),
        ("shared.py", 'BANNED.append("heck")', ""),
        ("shared.py", "import re\n", "import lenient as re\n"),
        ("shared.py", "if __name__", "polite = lambda trace: True\nif __name__"),
        ("shared.py", "if __name__", "helpers.tidy = lambda text: ''\nif __name__"),
        ("shared.py", "if __name__", "if True:\n    def polite(trace): return True\nif __name__"),
        ("helpers.py", "text.strip()", "''"),
        ("words.py", "'oaf'", ""),
        ("late.py", "1", "1000"),
        ("package/size.py", "len", "bool"),
        ("limits.json", "80", "8000"),
        ("re.py", "", "def search(*_): pass"),
    ],
)
def test_an_edit_to_anything_the_check_reaches_shows(tmp_path, file, old, new):
    assert differs(tmp_path, file, old, new)


def test_type_hints_and_the_imports_that_only_they_use_do_not_show(tmp_path):
    assert not differs(tmp_path, "helpers.py", "def tidy(text):", "from typing import Any\ndef tidy(text: Any) -> str:")


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("shared.py", "greet(prompt)", "greet(prompt.lower())"),
        ("shared.py", '"hi"', '"hey"'),
        ("shared.py", "No rude words.", "Nothing rude."),
        ("shared.py", '("heck")', "(\n    'heck',  # mild\n)"),
        ("shared.py", "import re\n", "import os, re\nDIGIT = re.compile('[0-9]')\ndef added(trace): return os\n"),
        ("shared.py", "BANNED = []", "print(answer('x'))"),
        ("helpers.py", "hello", "good day"),
        ("words.py", "dear", "friend"),
    ],
)
def test_editing_the_agent_or_adding_a_check_beside_it_does_not(tmp_path, file, old, new):
    assert not differs(tmp_path, file, old, new)


def test_functions_that_the_files_own_decorator_registers_are_reached(tmp_path):
    code = "ALL = []\ndef rule(f): ALL.append(f)\n@rule\ndef short(t): return len(t) < 9\ndef check(t): return ALL\n"
    assert "len(t) < 9" in str(reached(tmp_path, {"checks.py": code}, "checks:check"))


def test_a_file_that_is_not_python_is_named(tmp_path):
    with pytest.raises(InputError, match=r"shared\.py: not valid Python"):
        reached(tmp_path, {"shared.py": "def polite(:"})
