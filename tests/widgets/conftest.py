import pytest

from evalkit.pipeline.init import init_suite


@pytest.fixture
def support(tmp_path):
    """A copy of the example suite."""
    init_suite(tmp_path / "support")
    return tmp_path / "support"


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    from tests.fakes.jupyter_lab import jupyter_lab

    with jupyter_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab
