import pytest
from forked import run_benchmark


@pytest.mark.slow
@pytest.mark.usefixtures("only_device")
def test_the_benchmark_runs_and_draws_its_chart(device, tmp_path):
    pytest.importorskip("matplotlib")
    only = "cpu/" if device == "cpu" else "jpeg/(cuev|stock|ceiling)"
    output = run_benchmark("loader_speed", "--quick", "--only", only, "--chart", tmp_path / "chart.svg")
    _, reruns = output.split("taking turns\n")
    assert [line.split()[1] for line in reruns.splitlines()] == ["cuev", "stock"]
    assert "Batches a second" in (tmp_path / "chart.svg").read_text()
