"""Remake the README's pictures, from the simulated support example.

python -m tests.benchmarks.pictures
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from evalkit.pipeline.init import init_suite
from tests.fakes.jupyter_lab import lab_page

PICTURES = Path(__file__).parents[2] / "docs" / "pictures"
POLICY_LINE = "Check the refund policy before you refund, and decline what it does not allow."
PADDING = 20


def save(page, name, first, last):
    """From the top of one element to the bottom of another, in few enough colours to keep the file small."""
    top, bottom = first.bounding_box(), last.bounding_box()
    clip = top | {"height": bottom["y"] + bottom["height"] - top["y"]}
    shot = Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True))).convert("RGB")
    picture = Image.new("RGB", (shot.width + 2 * PADDING, shot.height + 2 * PADDING), "white")
    picture.paste(shot, (PADDING, PADDING))
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(PICTURES / name, optimize=True)
    print(f"{PICTURES / name}: {(PICTURES / name).stat().st_size // 1000} kB")


def picture_tuner(page):
    """A floor a little higher than the suite's own, against a drop that is hard to catch."""
    for _ in range(8):
        page.locator(".ek-floor .noUi-handle").press("ArrowRight")
    page.get_by_label("Fall by").fill("70%")
    page.get_by_text("loses 70% of its passes").wait_for()
    page.wait_for_function("!document.querySelector('.ek-stale')")
    page.evaluate("document.activeElement.blur()")
    tuner = page.locator(".ek-panel:has(.ek-tuned)")
    tuner.scroll_into_view_if_needed()
    page.wait_for_timeout(500)
    save(page, "tuner.png", tuner, tuner.locator(".ek-chart").last)


def picture_report(page, suite):
    """The run that `make demo` blocks, with its first regressed case open."""
    prompt = suite / "prompt.md"
    prompt.write_text(prompt.read_text().replace(POLICY_LINE, "Refund at once."))
    gate = subprocess.run([sys.executable, "-m", "evalkit", "gate", suite.name], cwd=suite.parent, capture_output=True)
    assert gate.returncode == 1, gate.stdout
    page.goto((suite / ".evalkit" / "gate" / "report.html").as_uri())
    case = page.locator(".ek-case").first
    case.evaluate("details => details.open = true")
    case.locator(".ek-beside").first.wait_for()
    save(page, "report.png", page.locator("header.ek-verdict"), case)


def main():
    PICTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        suite = Path(scratch, "support")
        init_suite(suite)
        with lab_page(suite, suite / "gate.ipynb", height=1500) as page:
            picture_tuner(page)
            picture_report(page.context.new_page(), suite)


if __name__ == "__main__":
    main()
