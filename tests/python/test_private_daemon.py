"""`cuev.private_daemon`, which is `cuevctl run` for a block."""

import os
import signal
import subprocess

import pytest

import cuev
import driver
import fake_mps
from helpers import TIMEOUT, ctl, ctl_json, finish, is_listening, start, wait_until
from jobs import leftovers, nothing_left, pid_of, processes, python, require_real_mps


def test_the_block_and_its_children_have_their_own_names():
    with nothing_left():
        before = dict(os.environ)
        with cuev.private_daemon() as outer:
            event = cuev.create_counter("same")
            with cuev.private_daemon() as inner:
                finish(start(lambda: cuev.create_counter("same", keep=True).record()))
                cuev.open_event("same").synchronize(1)
            assert (os.environ["CUEV_SOCKET"], inner != outer) == (outer, True)
            ctl("record", "same")
            event.synchronize(1)
        assert os.environ == before


def test_an_exception_ends_it_but_a_fork_that_leaves_the_block_does_not():
    def use():
        with cuev.private_daemon():
            if (child := os.fork()) == 0:
                return
            assert os.waitpid(child, 0)[1] == 0
            ctl("create", "still-here")
            raise KeyError

    def use_and_end_the_fork():
        use()
        os._exit(0)

    with nothing_left(), pytest.raises(KeyError):
        use_and_end_the_fork()


def test_a_killed_program_leaves_no_daemon_though_its_fork_lives_on():
    script = """
        import cuev, os
        with cuev.private_daemon():
            if os.fork() == 0:
                print(os.getpid())
            sys.stdin.read()
    """
    with nothing_left():
        with subprocess.Popen(python(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
            fork = int(program.stdout.readline())
            program.send_signal(signal.SIGKILL)
            wait_until(lambda: [each[0] for each in leftovers()] == [fork])
        wait_until(lambda: leftovers() == [])


@pytest.mark.parametrize("victim", ["cuevd", "cuev-supervisor"])
def test_nothing_is_left_after_a_helper_is_killed(victim):
    with nothing_left():
        os.environ["CUEV_AUTOSTART"] = "1"
        with cuev.private_daemon() as socket:
            os.kill(pid_of(victim), signal.SIGKILL)
            wait_until(lambda: "cuevd" not in processes().values() and not is_listening(socket))
            if victim == "cuevd":
                cuev.create_counter("on-another-daemon", keep=True)


def test_a_failure_to_start_is_an_error_that_says_why():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with nothing_left():
        before = dict(os.environ)
        with pytest.raises(cuev.Error, match=r"MPS needs a GPU|libcuda"), cuev.private_daemon(mps=True):
            pytest.fail("it started")
        assert os.environ == before


def check_mps():
    script = """
        import cuev, driver, os, subprocess
        def server():
            return subprocess.check_output(["nvidia-cuda-mps-control"], input=b"get_server_list\\n")
        with cuev.private_daemon(mps=True):
            driver.use_gpu()
            first = server()
            clients = subprocess.check_output(["nvidia-cuda-mps-control"], input=b"get_client_list " + first)
            assert int(clients) == os.getpid()
        driver.Stream().finish()
        with cuev.private_daemon(mps=True):
            assert server() == first
            cuev.create_event(device=0).record(driver.Stream())
    """
    with nothing_left():
        before = dict(os.environ)
        with cuev.private_daemon(mps=True):
            assert ctl_json("status")["daemons"][0]["mps"] == os.environ["CUDA_MPS_PIPE_DIRECTORY"]
        assert (os.environ == before, leftovers()) == (True, [])

        result = subprocess.run(python(script), capture_output=True, text=True, timeout=TIMEOUT)
        assert (result.returncode, result.stderr) == (0, "")
        wait_until(lambda: leftovers() == [])


@pytest.mark.slow
@pytest.mark.simulated
def test_mps_ends_with_the_block_unless_the_program_uses_it(tmp_path):
    fake_mps.install(tmp_path)
    check_mps()


@pytest.mark.frameworks
def test_real_mps_ends_with_the_block_unless_the_program_uses_it():
    require_real_mps()
    check_mps()


@pytest.mark.simulated
def test_mps_is_refused_once_cuda_has_started(tmp_path):
    fake_mps.install(tmp_path)
    driver.use_gpu()
    with nothing_left():
        with pytest.raises(cuev.InvalidArgument, match="has started CUDA"), cuev.private_daemon(mps=True):
            pytest.fail("it started")
        with cuev.private_daemon():
            cuev.create_counter().record(driver.Stream())
