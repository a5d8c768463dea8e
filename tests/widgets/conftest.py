import pytest

from evalkit.pipeline.init import init_suite


@pytest.fixture
def support(tmp_path):
    """A copy of the example suite."""
    init_suite(tmp_path / "support")
    return tmp_path / "support"
