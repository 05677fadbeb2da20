import gc
import importlib.util
import os

import pytest

# Before PyTorch and NumPy load. Their idle threads would spin, and take the cores from the processes under test.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_sessionstart():
    if importlib.util.find_spec("torch") is None:
        pytest.exit("SKIPPED: the loader's tests need PyTorch", returncode=77)


def pytest_collection_finish():
    """The tests fork thousands of processes, so what each would repeat is done once here."""
    importlib.import_module("numpy.random")  # every worker seeds it
    # pytest imports it when a finalizer raises, as PyTorch's iterators do in later workers. Before Python 3.12, that
    # can break an import that the collector interrupted, and PyTorch's worker then drops its batch.
    importlib.import_module("tracemalloc")
    gc.freeze()  # or a collection in a fork copies all of PyTorch's pages


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.frameworks)])
def device(request):
    return request.param


@pytest.fixture
def only_device(device, monkeypatch):
    """For libraries that take a GPU if they see one."""
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def _private_daemon(daemon):
    pass
