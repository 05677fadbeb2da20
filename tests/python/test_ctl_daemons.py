"""How `cuevctl` finds daemons, and leaves them as they are."""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from helpers import TIMEOUT, ctl, ctl_json, is_listening, stopped, wait_until

CLONE_NEWUSER = 0x10000000


@pytest.mark.slow
def test_a_silent_daemon_is_not_mistaken_for_the_process_that_made_its_socket():
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder, socket.socket(socket.AF_UNIX) as listener:
        path = os.environ["CUEV_SOCKET"] = f"{folder}/socket"
        listener.bind(path)
        listener.listen()
        assert f'"{path}" did not answer' in ctl("status", "--timeout", 1, code=6)

        as_systemd_would = "LISTEN_PID=$$ LISTEN_FDS=1 exec cuevd --log-level off 3<&0 </dev/null"
        with subprocess.Popen(["sh", "-c", as_systemd_would], stdin=listener) as activated:
            try:
                assert ctl_json("status", "--timeout", TIMEOUT)["daemons"][0]["pid"] == activated.pid
                Path(folder, "link").symlink_to(path)
                with stopped(activated):
                    for way in (path, f"{folder}/link"):
                        assert f"pid {activated.pid}, did not" in ctl("status", "--socket", way, "--timeout", 1, code=6)
            finally:
                activated.kill()
        assert Path(f"{path}.lock").exists()
        assert f'"{path}" did not answer' in ctl("status", "--timeout", 1, code=6)


def test_no_command_starts_a_daemon():
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:
        os.environ.update(CUEV_SOCKET=f"{folder}/socket", CUEV_AUTOSTART="1")
        for command in ("status", "list", "top", "why"):
            assert "no daemon listens" in ctl(command, code=3)
        ctl("metrics")
        for command in ("break", "create", "record", "wait", "remove"):
            ctl(command, "name", code=3)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert ctl_json("doctor")["ok"]
        assert os.listdir(folder) == []


@pytest.mark.slow
def test_looking_does_not_keep_an_idle_daemon():
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:
        where = ["--socket", f"{folder}/socket"]
        with subprocess.Popen(["cuevd", *where, "--idle-exit", "1", "--log-level", "off"]) as idle:
            wait_until(lambda: subprocess.run(["cuevctl", "status", *where], capture_output=True) and idle.poll() == 0)


def enter_user_namespace():
    """So that the default folder is nobody else's."""
    real, made_up = os.geteuid(), 1_000_000 + os.getpid()
    if ctypes.CDLL(None).unshare(CLONE_NEWUSER) != 0:
        pytest.skip("this machine allows no user namespaces")
    Path("/proc/self/uid_map").write_text(f"{made_up} {real} 1")
    del os.environ["CUEV_SOCKET"]
    os.environ.pop("SLURM_JOB_ID", None)
    return Path(f"/tmp/cuev-{made_up}")


def up(*arguments):
    [family] = [each for each in ctl_json("metrics", *arguments)["metrics"] if each["name"] == "cuev_up"]
    return {sample["labels"]["socket"]: sample["value"] for sample in family["samples"]}


def enter_user_namespace_with_group():
    """Only then can it make files."""
    group = os.getegid()
    folder = enter_user_namespace()
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return folder


def test_finds_the_daemon_of_a_run_from_outside_it():
    folder = enter_user_namespace_with_group()
    try:
        status = json.loads(ctl("run", "--", "env", "-u", "CUEV_SOCKET", "cuevctl", "status", "--json"))
        assert [Path(each["socket"]).parent.parent for each in status["daemons"]] == [folder]
        assert (folder.stat().st_mode & 0o777, os.listdir(folder)) == (0o700, [])
    finally:
        shutil.rmtree(folder)


@pytest.mark.slow
def test_finds_the_daemons_of_slurm_jobs():
    folder = enter_user_namespace_with_group()
    sockets = [f"{folder}/cuevd-{job}.sock" for job in (7, 8)]
    folder.mkdir(0o700)
    daemons = [
        subprocess.Popen(["cuevd", "--log-level", "off"], env={**os.environ, "SLURM_JOB_ID": job}) for job in "78"
    ]
    try:
        wait_until(lambda: all(map(is_listening, sockets)))
        for path, names in zip(sockets, (["both"], ["both", "eight"]), strict=True):
            for name in names:
                ctl("create", name, "--socket", path)
        assert [each["socket"] for each in ctl_json("status")["daemons"]] == sockets
        assert [row["name"] for row in ctl_json("list")["events"]] == ["both", "both", "eight"]
        assert ctl_json("record", "eight")["socket"] == sockets[1]
        assert "pass --socket" in ctl("break", "both", code=2)
        os.environ["SLURM_JOB_ID"] = "7"
        ctl("record", "eight", code=4)
        del os.environ["SLURM_JOB_ID"]
        own = f"{folder}/cuevd.sock"
        assert up() == {own: 0, sockets[0]: 1, sockets[1]: 1}
        with stopped(daemons[0]):
            assert up("--timeout", 3) == {own: 0, sockets[0]: 0, sockets[1]: 1}
        daemons[1].kill()
        daemons[1].wait()
        assert up() == {own: 0, sockets[0]: 1}
        assert ctl_json("record", "both")["socket"] == sockets[0]
    finally:
        for each in daemons:
            each.kill()
        shutil.rmtree(folder)
