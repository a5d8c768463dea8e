"""Reading widgets without a browser."""

import html
import re
import time

AWKWARD = "<img src=x onerror=alert(1)></script> $1 and $2 \\(x\\) %{y}"


def text_of(widget):
    """What an HTML widget, or a box of them, reads as."""
    if hasattr(widget, "children"):
        return " ".join(map(text_of, widget.children))
    markup = widget.value if hasattr(widget, "value") else widget.description
    markup = re.sub(r"<style>.*?</style>", "", str(markup), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def click_and_wait(button):
    button.click()
    wait_until(lambda: not button.disabled)
