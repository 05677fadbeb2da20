import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import PATIENCE


def test_the_benchmark_runs_and_draws_its_chart(device, tmp_path):
    pytest.importorskip("matplotlib")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    only = "cpu/" if device == "cpu" else "jpeg/(cuev|stock|ceiling)"
    command = [sys.executable, "-B", "-m", "loader_speed", "--quick", "--only", only, "--chart", tmp_path / "chart.svg"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3] / "bench", text=True, timeout=2 * PATIENCE)
    _, rematch = output.split("taking turns\n")
    assert [line.split()[1] for line in rematch.splitlines()] == ["cuev", "stock"]
    assert "Batches a second" in (tmp_path / "chart.svg").read_text()
