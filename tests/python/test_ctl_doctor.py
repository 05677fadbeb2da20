"""The checks of `cuevctl doctor`, and their cures."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from helpers import ctl, ctl_json, is_listening, wait_until


def doctor_checks(code=0):
    return {check["name"]: check for check in ctl_json("doctor", code=code)["checks"]}


def test_doctor_takes_no_gpu_for_no_failure(daemon):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    checks = doctor_checks()
    assert (checks["driver"]["result"], checks["host counter"]["result"]) == ("note", "ok")
    assert "there is no GPU" in ctl("doctor")


@pytest.mark.cuda
@pytest.mark.parametrize("with_daemon", [True, False])
def test_doctor_passes_both_kinds_on_each_gpu(daemon, with_daemon):
    if not with_daemon:
        os.environ.update(CUEV_SOCKET=os.environ["CUEV_SOCKET"] + "-unused", CUEV_AUTOSTART="1")
    checks = doctor_checks()
    on_gpus = [check for name, check in checks.items() if name.startswith("GPU")]
    assert f"shows {len(on_gpus) // 2} GPU" in checks["driver"]["detail"]
    assert {(check["result"], "no daemon" in check["detail"]) for check in on_gpus} == {("ok", not with_daemon)}


@pytest.mark.simulated
def test_doctor_catches_a_driver_whose_streams_do_not_wait(daemon):
    os.environ["CUEV_SIM_IGNORE_WAITS"] = "1"
    check = doctor_checks(code=1)["GPU 1 ipc event"]
    assert (check["result"], check["detail"]) == ("failed", "a wait ended before its record")


@pytest.mark.slow
@pytest.mark.simulated
def test_doctor_takes_a_driver_that_is_slow_to_end_a_context_for_no_failure():
    os.environ.update(CUDA_VISIBLE_DEVICES="0", CUEV_AUTOSTART="1", CUEV_SIM_SLOW_RELEASE="6")
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:
        os.environ["CUEV_SOCKET"] = f"{folder}/socket"
        assert [check["result"] for name, check in doctor_checks().items() if name.startswith("GPU")] == ["ok"] * 2


@pytest.mark.simulated
@pytest.mark.parametrize("with_daemon", [True, False])
def test_doctor_takes_exclusive_mode_for_no_failure(daemon, with_daemon):
    if not with_daemon:
        os.environ.update(CUEV_SOCKET=os.environ["CUEV_SOCKET"] + "-unused", CUEV_AUTOSTART="1")
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:
        os.environ["CUEV_SIM_EXCLUSIVE"] = folder
        on_gpus = [check for name, check in doctor_checks().items() if name.startswith("GPU")]
        assert [(check["result"], "exclusive mode" in check["detail"]) for check in on_gpus] == [("note", True)] * 4
        if with_daemon:
            assert ctl_json("status")["daemons"][0]["gpus"] == []
        os.environ["CUEV_SIM_MPS"] = "1"
        assert doctor_checks()["GPU 0 ipc event"]["result"] == "ok"


def test_doctor_gives_each_failure_its_cure():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:
        path = os.environ["CUEV_SOCKET"] = f"{folder}/socket"
        assert "start cuevd" in doctor_checks(code=1)["socket"]["cure"]
        with subprocess.Popen(["cuevd", "--max-events", "1", "--log-level", "off"]) as full:
            try:
                wait_until(lambda: is_listening(path))
                ctl("create", "only")
                ctl("create", "another", code=9)
                assert "--max-events" in doctor_checks(code=1)["limits"]["cure"]
            finally:
                full.terminate()
        os.environ["CUEV_AUTOSTART"] = "1"
        Path(path).touch()
        assert "Cure: remove it" in ctl("doctor", code=1)
        os.environ["CUEV_SOCKET"] = "/" + "x" * 200
        assert "at most 107 bytes" in doctor_checks(code=1)["socket"]["cure"]
