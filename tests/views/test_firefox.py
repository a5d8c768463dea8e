"""The reports in Firefox. Playwright drives only its own build of it, so these speak WebDriver BiDi."""

import asyncio
import json
import re
import shutil
import subprocess
from itertools import count

import aiohttp
import pytest

from evalkit.pipeline.init import init_suite
from evalkit.store.files import packaged
from tests.conftest import missing

OFFLINE = 'user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n'
LOOK = """(async () => {
    const all = selector => [...document.querySelectorAll(selector)];
    while (!all("figure").every(figure => figure.querySelector(".xtick"))) await new Promise(done => setTimeout(done));
    for (const box of all("input[type=search]")) {
        box.value = "opening-hours";
        box.dispatchEvent(new Event("input", {bubbles: true}));
    }
    return JSON.stringify({
        heading: document.querySelector("h1").innerText,
        heights: all("figure .main-svg:first-child").map(each => each.getBoundingClientRect().height),
        found: all(".ek-case:not([hidden]) .ek-name b").map(each => each.textContent),
        overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    });
})()"""


@pytest.fixture
def firefox(tmp_path):
    """The address of a Firefox that can look up no host."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        missing("no firefox on PATH")
    (profile := tmp_path / "profile").mkdir()
    (profile / "user.js").write_text(OFFLINE)
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[0] for line in process.stderr if (found := re.search(r"ws://127\.0\.0\.1:\d+", line)))
        finally:
            process.terminate()


async def look_at(address, paths):
    async with asyncio.timeout(120), aiohttp.ClientSession() as http, http.ws_connect(f"{address}/session") as socket:

        async def call(method, **params):
            await socket.send_json({"id": next(numbers), "method": method, "params": params})
            reply = await socket.receive_json()
            assert reply["type"] == "success", reply
            return reply["result"]

        numbers, seen = count(), []
        await call("session.new", capabilities={})
        tab = (await call("browsingContext.create", type="tab"))["context"]
        await call("browsingContext.setViewport", context=tab, viewport={"width": 900, "height": 1400})
        for path in paths:
            await call("browsingContext.navigate", context=tab, url=path.as_uri(), wait="complete")
            answer = await call("script.evaluate", expression=LOOK, target={"context": tab}, awaitPromise=True)
            seen.append(json.loads(answer["result"]["value"]))
        return seen


def test_the_gates_and_the_historys_reports_draw_and_can_be_searched(firefox, run_evalkit, tmp_path):
    init_suite(suite := tmp_path / "support")
    (suite / "prompt.md").write_text("Refund at once.")
    assert run_evalkit("gate", suite, "--out", tmp_path / "gate").returncode == 1
    assert run_evalkit("history", "show", packaged("data/history"), "--out", tmp_path / "trends").returncode == 0
    gate, trends = asyncio.run(look_at(firefox, [tmp_path / name / "report.html" for name in ("gate", "trends")]))
    assert (gate["heading"], gate["found"], "signals fired" in trends["heading"]) == (
        "Blocked",
        ["opening-hours"],
        True,
    )
    for report in (gate, trends):
        assert (len(report["heights"]) > 3, min(report["heights"]) > 200, report["overflow"]) == (True, True, 0)
