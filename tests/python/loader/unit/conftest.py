"""The loader's parts, each alone: no daemon, no workers and no GPU."""

import pytest


@pytest.fixture(autouse=True)
def _private_daemon():
    """Overrides the fixture of the folder above, which starts one."""
