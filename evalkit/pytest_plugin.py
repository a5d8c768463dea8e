"""`pytest --evalkit SUITE`: one gate, reported as one test for each case.

pytest loads this module in every run, so it imports nothing more of evalkit until the option is given.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from evalkit.pipeline.result import GateResult


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("evalkit")
    group.addoption("--evalkit", action="append", metavar="SUITE", help="Gate this suite, as one test for each case.")
    group.addoption("--evalkit-base", metavar="REF", help="Gate it with --base REF.")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    report = yield
    if isinstance(collector, pytest.Session):
        for folder in collector.config.getoption("evalkit") or ():
            path = Path(folder).absolute()
            report.result.append(SuiteTests.from_parent(collector, name=path.name, path=path, nodeid=folder))
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for result in config.stash.get(_RESULTS, []):
        terminalreporter.section("evalkit")
        terminalreporter.line(repr(result))


_RESULTS = pytest.StashKey[list["GateResult"]]()


class SuiteTests(pytest.Collector):
    """A suite, whose gate runs once, when the first of its tests does."""

    def collect(self) -> Iterator["CaseTest"]:
        from evalkit.records.errors import InputError
        from evalkit.store.suite import read_suite

        try:
            self.case_ids = [case.id for case in read_suite(self.nodeid).cases]
        except InputError as error:
            raise self.CollectError(str(error)) from None
        return (CaseTest.from_parent(self, name=case_id) for case_id in self.case_ids)

    @cached_property
    def result(self) -> "GateResult":
        from evalkit.pipeline.result import open_result
        from evalkit.store.files import locked
        from evalkit.store.run_folder import default_out

        if not (run_id := getattr(self.config, "workerinput", {}).get("testrunuid")):
            return self._gate()
        # The processes of pytest-xdist share one gate.
        out = default_out(self.path)
        marker = out.with_name("pytest-run")
        with locked(self.path / marker.name, wait_s=-1):
            if marker.exists() and marker.read_text() == run_id:
                return open_result(out)
            result = self._gate()
            marker.write_text(run_id if result.out else "")
            return result

    def _gate(self) -> "GateResult":
        """Only the cases that -k or --lf left are paid for. Under a base they all run, as the command requires."""
        from evalkit.pipeline.gate import gate

        selected = [item.name for item in self.session.items if item.parent is self]
        base = self.config.getoption("evalkit_base")
        result = gate(self.nodeid, base=base, cases=selected if len(selected) < len(self.case_ids) and not base else ())
        self.config.stash.setdefault(_RESULTS, []).append(result)
        return result


class CaseTest(pytest.Item):
    """A case. It fails for what the verdict holds against it, and a reason that is about no case fails them all."""

    parent: SuiteTests

    def runtest(self) -> None:
        from evalkit.views.text import case_lines

        if lines := case_lines(self.parent.result, self.name):
            pytest.fail(lines, pytrace=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name
