"""What all notebooks share: where they and their suite are, and how their parameters are checked."""

import re
from collections.abc import Iterable
from pathlib import Path

from evalkit.agents.terminal import ipython_shell, is_headless
from evalkit.records.errors import InputError
from evalkit.store.files import packaged
from evalkit.store.parsing import did_you_mean, raise_problems
from evalkit.store.secrets import is_secret_name
from evalkit.store.settings import SETTINGS_FILE
from evalkit.store.suite import suite_folder

EXAMPLE_SUITE = "data/support"

_ASSIGNED_NAME = re.compile(r"^([\w-]+) *[:=]", re.MULTILINE)
_INJECTED_HEADING = "# Parameters\n"


def notebook_path(name: str, suite: Path | str) -> Path:
    """The suite's own NAME.ipynb, or else the packaged one."""
    own = suite_folder(suite) / f"{name}.ipynb"
    return own if own.exists() else packaged("notebooks") / own.name


def find_suite(suite: object) -> Path:
    """The folder that a notebook's `suite` parameter names. `None` is the suite here, or else the example."""
    if suite is None:
        return Path() if Path(SETTINGS_FILE).exists() else packaged(EXAMPLE_SUITE)
    return suite_folder(text_parameter("suite", suite))


def text_parameter(name: str, value: object) -> str:
    """`papermill -p` turns 0071234 into 71234 and 12e4567 into infinity, so a number cannot be turned back."""
    if not isinstance(value, str | Path):
        raise InputError(f"the parameter {name} is {value!r}, not text; with papermill, pass it as -r {name} VALUE")
    if value == "":
        raise InputError(f"the parameter {name} is empty; give it a value, or leave it out")
    return str(value)


def texts_parameter(name: str, value: object) -> list[str]:
    """A list of texts, which may be given as one text, or as None for none."""
    if value is None:
        return []
    return [text_parameter(name, item) for item in (value if isinstance(value, list | tuple) else [value])]


def flag_parameter(name: str, value: object) -> bool:
    """`papermill -p` leaves `false` a string, which Python takes for true."""
    word = str(value).lower()
    if word not in ("true", "false", "1", "0"):
        raise InputError(f"the parameter {name} is {value!r}; use true or false")
    return word in ("true", "1")


def check_parameters() -> None:
    """Refuse what papermill injected into the running notebook unless its `parameters` cell declares it."""
    shell = ipython_shell()
    cells: list[str] = shell.history_manager.input_hist_raw if shell else []
    injected = [place for place, source in enumerate(cells) if source.startswith(_INJECTED_HEADING)]
    if injected and is_headless():
        names = assigned_names(cells[injected[-1]])
        require_known_parameters(names, cells[injected[-1] - 1], place="the notebook")


def assigned_names(cell: str) -> list[str]:
    return _ASSIGNED_NAME.findall(cell)


def require_known_parameters(names: Iterable[str], parameters_cell: str, *, place: str) -> None:
    declared = assigned_names(parameters_cell)
    if not declared:
        raise InputError(f'{place}: no cell tagged "parameters" sets any; restore that cell from evalkit\'s own copy')
    raise_problems([f"{place}: {_unknown(name, declared)}" for name in names if name not in declared])


def _unknown(name: str, declared: list[str]) -> str:
    if is_secret_name(name):
        return (
            f'unknown parameter "{name}"; pass a secret in an environment variable. papermill writes every parameter '
            "into the output notebook, so delete that file, and replace the secret if the file was shared"
        )
    return f'unknown parameter "{name}"; {did_you_mean(name, declared)}'
