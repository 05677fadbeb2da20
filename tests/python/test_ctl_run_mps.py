"""`cuevctl run --mps`, with a stand-in for MPS and with the real one. No test kills a client that has GPU work."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import fake_mps
from helpers import TIMEOUT, ctl, ctl_json, require, wait_until
from jobs import end_of, leftovers, nothing_left, processes, python, require_real_mps, run, start_job

CLIENT = """
    import driver, os, signal
    driver.use_gpu()
    {}
    print(os.getpid(), os.environ["CUDA_MPS_PIPE_DIRECTORY"], os.environ["CUEV_SOCKET"])
    sys.stdin.read()
"""
SLEEPS = "print(os.getpid()); signal.pause()"
GPUS = "import subprocess; subprocess.run(['cuevd', '--list-gpus'])"


def mps_check(*wrapper):
    output = subprocess.run([*wrapper, "cuevctl", "doctor", "--json"], capture_output=True, timeout=2 * TIMEOUT).stdout
    checks = {check["name"]: check for check in json.loads(output)["checks"]}
    assert [check for name, check in checks.items() if check["result"] == "failed" and name != "socket"] == []
    return checks["MPS"]


def start_server_to_join():
    """Returns the job that owns it. Later jobs are its guests."""
    owner, [_, theirs, _] = start_job("--mps", *python(CLIENT.format("")))
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = theirs
    return owner


def check_a_private_server():
    with nothing_left() as folder:
        jobs = [start_job("--mps", *python(CLIENT.format(""))) for _ in "ab"]
        (_, first, socket), (_, second, _) = (words for _, words in jobs)
        assert (first != second, Path(first).parent.parent) == (True, folder)
        assert ctl_json("status", "--socket", socket)["daemons"][0]["mps"] == first
        assert f"MPS is in use, through {first}." in ctl("status", "--socket", socket)
        without_the_program = {**os.environ, "PATH": ""}
        status = subprocess.check_output(
            [shutil.which("cuevctl"), "status", "--socket", socket], env=without_the_program
        )
        assert b"MPS is in use" in status
        assert [end_of(job) for job, _ in jobs] == [(0, "", "")] * 2
        assert "MPS is not in use." in run("cuevctl", "status").stdout
        assert mps_check("cuevctl", "run", "--mps")["result"] == "ok"
        without = mps_check()
        assert (without["result"], "cuevctl run --mps" in without["detail"]) == ("note", True)


def check_joining():
    with nothing_left():
        owner, [_, theirs, their_socket] = start_job("--mps", *python(CLIENT.format("")))
        os.environ["CUDA_MPS_PIPE_DIRECTORY"] = theirs
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        guest, [_, ours, our_socket] = start_job("--mps", *python(CLIENT.format("")))
        assert (ours, our_socket != their_socket) == (theirs, True)
        assert end_of(guest) == (0, "", "")
        assert ctl_json("status", "--socket", their_socket)["daemons"][0]["mps"] == theirs
        assert end_of(owner) == (0, "", "")


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("check", [check_a_private_server, check_joining])
@pytest.mark.parametrize("version", ["13000", "12000"])
def test_a_job_gets_a_server(tmp_path, check, version):
    fake_mps.install(tmp_path)
    os.environ["CUEV_SIM_VERSION"] = version
    check()


@pytest.mark.frameworks
@pytest.mark.parametrize("check", [check_a_private_server, check_joining])
def test_a_job_gets_a_real_server(check):
    require_real_mps()
    check()


@pytest.mark.simulated
@pytest.mark.parametrize("visible", ["1", "1,0"])
def test_the_job_sees_the_gpus_that_it_would_without_mps(tmp_path, visible):
    fake_mps.install(tmp_path)
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    with nothing_left():
        expected = run(*python(GPUS)).stdout
        assert expected.startswith("GPU-a1a1")
        assert run("--mps", *python(GPUS)).stdout == expected


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, "MPS needs a GPU"),
        ({"PATH": str(Path(shutil.which("cuevctl")).parent)}, "nvidia-cuda-mps-control is not on the PATH"),
        ({"CUEV_SIM_CRASHES": "1"}, "started CUDA ended with 137"),
        ({"FAKE_MPS_FAILURE": "exits"}, "ended with 3 as it started\nIts log ends:\na line of the log"),
        ({"FAKE_MPS_FAILURE": "unused"}, "CUDA does not use its server"),
        ({"FAKE_MPS_FAILURE": "one-gpu"}, "does not have all of the GPUs"),
    ],
)
def test_the_job_does_not_start_without_mps(tmp_path, settings, words):
    fake_mps.install(tmp_path)
    os.environ.update(settings)
    with nothing_left():
        result = run("--mps", "/bin/echo", "started")
        assert (result.returncode, result.stdout, words in result.stderr) == (125, "", True), result


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_a_start_that_hangs_can_be_ended(tmp_path, ending):
    fake_mps.install(tmp_path)
    os.environ["FAKE_MPS_FAILURE"] = "hangs"
    with nothing_left():
        command = ["cuevctl", "run", "--mps", "--timeout", "600" if ending else "3", "echo", "started"]
        job = subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        if ending:
            wait_until(lambda: "nvidia-cuda-mps" in processes().values())
            job.send_signal(ending)
        status, output, errors = end_of(job)
        assert (status, output, "mps-control did not start in time" in errors) == (
            -ending if ending else 125,
            "",
            not ending,
        )


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_clients_gpu_work_is_ended_before_a_signal_kills_it(tmp_path, ending):
    log = fake_mps.install(tmp_path)
    with nothing_left():
        job, [client] = start_job("--mps", *python(CLIENT.format(SLEEPS)))
        job.send_signal(ending)
        assert end_of(job) == (-ending, "", "")
        assert log() == [f"terminated {client}", "quit"]


@pytest.mark.simulated
def test_a_client_that_handles_the_signal_keeps_its_gpu(tmp_path):
    log = fake_mps.install(tmp_path)
    with nothing_left():
        handles = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); print('ready'); import time"
        job, _ = start_job("--mps", *python(CLIENT.format(f"{handles}\n    while True: time.sleep(0.05)")))
        job.terminate()
        assert end_of(job) == (7, "", "")
        assert log() == ["quit"]


@pytest.mark.slow
@pytest.mark.simulated
def test_on_a_shared_server_only_the_jobs_own_leftovers_are_ended(tmp_path):
    log = fake_mps.install(tmp_path)
    with nothing_left():
        owner = start_server_to_join()
        ignores = f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {SLEEPS}"
        guest, [left] = start_job("sh", "-c", '"$@" & cat', "sh", *python(CLIENT.format(ignores)))
        assert end_of(guest) == (0, "", "")
        assert set(log()) == {f"terminated {left}"}
        assert end_of(owner) == (0, "", "")


@pytest.mark.slow
@pytest.mark.simulated
def test_a_killed_supervisor_harms_no_other_job_on_a_shared_server(tmp_path):
    log = fake_mps.install(tmp_path)
    with nothing_left():
        owner = start_server_to_join()
        guest, [client, supervisor] = start_job(
            *python(CLIENT.format("print(os.getpid(), os.getppid()); signal.pause()"))
        )
        os.kill(int(supervisor), signal.SIGKILL)
        assert (end_of(guest)[0], log()) == (125, [f"terminated {client}"])
        assert end_of(owner) == (0, "", "")


@pytest.mark.simulated
def test_the_end_of_a_private_server_names_the_outsiders_that_used_it(tmp_path):
    log = fake_mps.install(tmp_path)
    with nothing_left():
        owner = start_server_to_join()
        guest, [client, _, _] = start_job(*python(CLIENT.format("")))
        owner.stdin.close()
        wait_until(lambda: log() == [f"terminated {client}"])
        assert end_of(guest) == (0, "", "")
        assert (f"the GPU work of pid {client}" in owner.stderr.read(), owner.wait(TIMEOUT)) == (True, 0)


@pytest.mark.frameworks
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_real_client_is_ended_and_another_job_on_its_server_goes_on(ending):
    require_real_mps()
    with nothing_left():
        works = "print(os.environ['CUDA_MPS_PIPE_DIRECTORY']); input(); driver.call('cuCtxSynchronize')"
        owner, [theirs] = start_job("--mps", *python(CLIENT.format(works)))
        os.environ["CUDA_MPS_PIPE_DIRECTORY"] = theirs
        guest, [client] = start_job("--mps", *python(CLIENT.format(SLEEPS)))
        guest.send_signal(ending)
        assert end_of(guest) == (-ending, "", "")
        assert int(client) not in processes()
        owner.communicate("\n", TIMEOUT)
        assert owner.returncode == 0
        wait_until(lambda: leftovers() == [])


@pytest.mark.frameworks
def test_data_arrives_whole_under_real_mps(tmp_path):
    require_real_mps()
    require("torch")
    (script := tmp_path / "job.py").write_text(
        "import multiprocessing, cuev, torch\n"
        "def produce(queue):\n"
        "    for number in range(200):\n"
        "        queue.put(torch.full((1 << 18,), number, device='cuda'))\n"
        "queue = cuev.Queue(8)\n"
        "producer = multiprocessing.get_context('fork').Process(target=produce, args=(queue,))\n"
        "producer.start()\n"
        "print(sum(bool((queue.get() == number).all()) for number in range(200)))\n"
        "producer.join()\n"
    )
    with nothing_left():
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        result = run("--mps", python("")[0], script)
        assert (result.returncode, result.stdout) == (0, "200\n"), result
        assert run("--mps", "cuev-ipc-demo").returncode == 0
