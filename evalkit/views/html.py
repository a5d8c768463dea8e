"""HTML is made from templates that escape every value, so that text from an agent or a judge stays text."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.records import wording
from evalkit.records.base import written
from evalkit.views import text, traces

if TYPE_CHECKING:
    from jinja2 import Environment

_FOLDER = Path(__file__).parent


@cache
def static(name: str) -> str:
    """A style sheet or script from `static/`."""
    return (_FOLDER / "static" / name).read_text(encoding="utf-8")


def render(template: str, /, **values: object) -> str:
    """Fill a template of this package, or another package's by its path, such as `noise/templates/summary.html`."""
    return text.visible(_environment().get_template(template).render(values))


def styled(html: str) -> str:
    """Make trusted HTML stand alone as a cell's output or in a widget: our style, and no math between dollar signs."""
    return f'<style>{static("evalkit.css")}</style><div class="ek tex2jax_ignore mathjax_ignore">{html}</div>'


def section(template: str, /, **values: object) -> str:
    """A filled template that stands alone."""
    return styled(render(template, **values))


def show_html(html: str) -> None:
    from IPython.display import display

    display({"text/html": html}, raw=True)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader([_FOLDER / "templates", _FOLDER.parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    for function in (wording.amount, wording.counted, wording.listed, wording.shorten, text.commands, text.moment):
        environment.filters[function.__name__] = function
    environment.globals.update(traces=traces, written=written)
    return environment
