import os
import subprocess
import sys

import pytest
import torch
from forked import ROOT, run_benchmark

from helpers import TIMEOUT


@pytest.mark.slow
def test_the_example_ends_with_the_final_weights(device):
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    command = [sys.executable, ROOT / "examples/latest_weights.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"requests on {device}" in result.stdout
    assert result.stdout.endswith("the server has exactly the final weights\n")


@pytest.mark.slow
def test_the_sharing_benchmark_runs_without_a_gpu():
    pytest.importorskip("torchvision")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    output = run_benchmark("sharing_speed", "--quick", "--only", "weights|jpeg/cuev$|uint8")
    rows = {"/".join(line.split()[:2]) for line in output.splitlines()}
    assert rows >= {"weights/cuev", "weights/queue", "weights/flat"}
    assert rows >= {"jpeg/cuev", "uint8/cuev", "uint8/cuev+stock", "uint8/stock"}
    assert "uint8/TensorSocket" in rows or "TensorSocket is SKIPPED" in output
