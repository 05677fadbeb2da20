import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import PATIENCE

ROOT = Path(__file__).parents[3]


def run(device, *arguments):
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    command = [sys.executable, "-B", *arguments]
    result = subprocess.run(command, cwd=ROOT / "bench", capture_output=True, text=True, timeout=2 * PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_example_ends_with_the_final_weights(device):
    output = run(device, ROOT / "examples/latest_weights.py")
    assert f"requests on {device}" in output
    assert output.endswith("the server has exactly the final weights\n")


def test_the_sharing_benchmark_runs_without_a_gpu():
    pytest.importorskip("torchvision")
    output = run("cpu", "-m", "sharing_speed", "--quick", "--only", "weights|jpeg/cuev$|uint8")
    rows = {"/".join(line.split()[:2]) for line in output.splitlines()}
    assert rows >= {"weights/cuev", "weights/queue", "weights/flat"}
    assert rows >= {"jpeg/cuev", "uint8/cuev", "uint8/cuev+stock", "uint8/stock"}
    assert "uint8/TensorSocket" in rows or "TensorSocket is SKIPPED" in output
