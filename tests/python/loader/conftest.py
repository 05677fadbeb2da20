import importlib.util

import pytest


def pytest_sessionstart():
    if importlib.util.find_spec("torch") is None:
        pytest.exit("SKIPPED: the loader's tests need PyTorch", returncode=77)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.frameworks)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _private_daemon(daemon):
    pass
