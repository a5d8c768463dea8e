"""evalkit as a user installs it: outside the checkout, with only what the package holds."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def test_the_wheel_holds_all_that_init_and_gate_need(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, CHECKOUT]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = tmp_path.glob("agent_evalkit-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"evalkit/notebooks/{path.name}" for path in CHECKOUT.glob("notebooks/*.ipynb")} <= set(names)
    assert not [name for name in names if ".evalkit/" in name or "__pycache__" in name]

    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    location = subprocess.check_output([sys.executable, "-c", "import evalkit; print(evalkit.__file__)"], **options)
    assert Path(location.strip()).is_relative_to(tmp_path)
    for command in ("init", "gate"):
        subprocess.run([sys.executable, "-m", "evalkit", command, "x"], check=True, **options)
    assert (tmp_path / "x/.evalkit/gate/report.html").exists()
