"""`cuevctl metrics`, as Prometheus reads it."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

import cuev
from helpers import SPECIAL_CHARACTERS, ctl, ctl_json, is_listening, stopped, wait_until


def test_metrics_have_each_objects_figures(daemon):
    event, channel = cuev.create_counter("event"), cuev.create_channel("channel", 8)
    event.record()
    waiter = threading.Thread(target=event.synchronize, args=(2,))
    waiter.start()
    wait_until(lambda: ctl_json("why")["waits"])
    lines = [line.rpartition(" ") for line in ctl("metrics").splitlines() if not line.startswith("#")]
    values = {series.partition(",")[0]: float(value) for series, _, value in lines}
    assert values['cuev_completed_total{name="event"'] == values['cuev_waiters{name="event"'] == 1
    assert values[f'cuev_issued_total{{name="{channel.name}"'] == 0
    assert values['cuev_used{what="events"'] == 2
    assert len(lines) == sum(len(family["samples"]) for family in ctl_json("metrics")["metrics"])
    event.record()
    waiter.join()


@pytest.mark.slow
def test_the_textfile_recipe_leaves_no_old_values_when_the_daemon_is_silent_or_gone(daemon):
    path = os.environ["CUEV_SOCKET"]
    down = [f'cuev_up{{socket="{path}"}} 0']
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:

        def collect(flags=""):
            recipe = f"cuevctl metrics {flags} > cuev.prom.new && mv cuev.prom.new cuev.prom"
            result = subprocess.run(recipe, shell=True, cwd=folder, capture_output=True, text=True, check=True)
            lines = Path(folder, "cuev.prom").read_text().splitlines()
            return [line for line in lines if not line.startswith("#")], result.stderr

        assert f'cuev_up{{socket="{path}"}} 1' in collect()[0]
        with stopped(daemon):
            series, complaint = collect("--timeout 1")
        assert series == down
        assert f"pid {daemon.pid}, did not answer" in complaint
        os.kill(daemon.pid, signal.SIGTERM)
        wait_until(lambda: not is_listening(path))
        assert collect() == (down, "")
        unusable = f"{folder}/cuev.prom/socket"
        series, complaint = collect(f"--socket {unusable}")
        assert series == [f'cuev_up{{socket="{unusable}"}} 0']
        assert complaint.count("cannot connect") == 1


def test_promtool_accepts_the_metrics(daemon):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    old = cuev.create_counter(SPECIAL_CHARACTERS)
    cuev.remove(SPECIAL_CHARACTERS)
    channel = cuev.create_channel("channel", 8)
    with old, cuev.create_counter(SPECIAL_CHARACTERS), channel.consumer(), channel.consumer():
        text = ctl("metrics")
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
