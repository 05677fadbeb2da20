"""`cuevctl run` gives a job its own daemon, is otherwise invisible to it, and leaves nothing."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import types
from pathlib import Path

import pytest

from helpers import SPECIAL_CHARACTERS, TIMEOUT, ctl, ctl_json, is_listening, require, state_of, stopped, wait_until
from jobs import end_of, leftovers, nothing_left, pid_of, processes, python, run, start_job

WAITS = ["sh", "-c", 'echo "$CUEV_SOCKET" $$; exec cat']
COUNTS = """
    import os, signal
    awaited = [signal.SIGINT, signal.SIGTERM]
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    {}
    print("ready")
    while signal.sigwait(awaited) == signal.SIGINT:
        print("interrupted")
    print("done")
"""


@contextlib.contextmanager
def supervisor_stopped():
    """So that a second copy of a signal could not merge with the first."""
    supervisor = pid_of_supervisor()
    with stopped(types.SimpleNamespace(pid=supervisor)):
        yield


def pid_of_supervisor():
    """Once it has left the job's session. Until then its forks have its name."""
    wait_until(lambda: "cuev-listener" in processes().values())
    supervisor = parent_of(pid_of("cuev-listener"))
    wait_until(lambda: os.getsid(supervisor) == supervisor)
    return supervisor


def test_two_jobs_have_their_own_names():
    with nothing_left():
        jobs = [start_job("sh", "-c", 'cuevctl create same >/dev/null && echo "$CUEV_SOCKET" && cat') for _ in "ab"]
        first, second = (socket for _, [socket] in jobs)
        assert first != second
        assert Path(first).parent.stat().st_mode & 0o777 == 0o700
        assert end_of(jobs[0][0]) == (0, "", "")
        assert [row["name"] for row in ctl_json("list", "--socket", second)["events"]] == ["same"]
        assert end_of(jobs[1][0]) == (0, "", "")


@pytest.mark.parametrize("before", [[], ["--"], ["--timeout", "30", "--"]])
def test_the_command_gets_its_arguments_input_and_descriptors_unchanged(before):
    arguments = ["", "--", "--mps", "--help", "[a,b]", "++", "run", SPECIAL_CHARACTERS]
    script = "import json, os; print(json.dumps([sys.argv[1:], input(), os.listdir('/proc/self/fd')]))"
    with nothing_left(), Path(os.devnull).open() as file:
        options = {"input": "typed\n", "pass_fds": [file.fileno()]}
        alone = subprocess.check_output([*python(script), *arguments], text=True, **options)
        assert run(*before, *python(script), *arguments, **options).stdout == alone
    assert json.loads(alone)[:2] == [arguments, "typed"]


def test_the_status_is_the_commands_or_says_why_there_is_none():
    with nothing_left() as folder:
        assert run("sh", "-c", "exit 42").returncode == 42
        assert run("sh", "-c", "kill -KILL $$").returncode == -signal.SIGKILL
        assert run("sh", "-c", "exit 137").returncode == 137
        assert run("cuevctl", "run", "sh", "-c", "exit 3").returncode == 3
        assert run("true", preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)).returncode == 0
        for arguments, code, words in [
            (["no\x1bsuch"], 127, "No such file"),
            ([str(folder)], 126, "Permission denied"),
            ([], 2, "no command"),
            (["--"], 2, "no command"),
            (["--msp", "true"], 2, "--msp"),
            (["--socket", "/dev/null/socket", "true"], 125, "cannot make a folder"),
            (["--socket", f"{folder}{'/.' * 40}/socket", "true"], 125, "at most 107 bytes"),
        ]:
            result = run(*arguments)
            assert (result.returncode, words in result.stderr, "\x1b" in result.stderr) == (code, True, False), result


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_a_signal_reaches_the_command_while_its_daemon_is_still_there(name):
    number = getattr(signal, name)
    handles = f"""
        import signal, subprocess
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print("ready")
        signal.sigwait([{number}])
        sys.exit(7 + subprocess.call(["cuevctl", "create", "saved"], stdout=subprocess.DEVNULL))
    """
    with nothing_left():
        job, _ = start_job(*python(handles))
        job.send_signal(number)
        assert end_of(job) == (7, "", "")
        job, _ = start_job("sh", "-c", "echo ready; exec sleep 600")
        job.send_signal(number)
        assert end_of(job) == (-number, "", "")


@pytest.mark.parametrize("name", ["USR1", "TERM", "XCPU"])
def test_a_schedulers_signal_to_every_process_leaves_the_daemon_running(name):
    with nothing_left():
        job, [socket] = start_job("sh", "-c", f'trap "" {name}; echo "$CUEV_SOCKET"; exec cat')
        ctl("create", "kept", "--socket", socket)
        for pid in processes():
            os.kill(pid, signal.Signals[f"SIG{name}"])
        ctl("record", "kept", "--socket", socket)
        assert end_of(job) == (0, "", "")


@pytest.mark.parametrize("has_own_group", [False, True])
def test_a_signal_to_the_group_reaches_the_command_once(has_own_group):
    with nothing_left():
        job, _ = start_job(*python(COUNTS.format("os.setpgid(0, 0)" if has_own_group else "")), start_new_session=True)
        with supervisor_stopped():
            os.killpg(job.pid, signal.SIGINT)
            if not has_own_group:
                assert job.stdout.readline() == "interrupted\n"
        job.terminate()
        assert end_of(job) == (0, "interrupted\ndone\n" if has_own_group else "done\n", "")


def test_a_signal_to_every_process_that_is_called_cuevctl_reaches_the_command():
    with nothing_left():
        job, _ = start_job("sh", "-c", "echo ready; exec sleep 600")
        wait_until(lambda: "cuev-listener" in processes().values())
        for pid in [pid for pid in processes() if b"cuevctl" in Path(f"/proc/{pid}/cmdline").read_bytes()]:
            os.kill(pid, signal.SIGTERM)
        assert end_of(job) == (-signal.SIGTERM, "", "")


@pytest.mark.parametrize("name", ["TSTP", "STOP"])
def test_a_command_that_suspends_itself_suspends_the_job(name):
    with nothing_left():
        job, _ = start_job("sh", "-c", f"echo; kill -{name} $$; echo resumed", preexec_fn=os.setpgrp)
        assert os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        os.killpg(job.pid, signal.SIGCONT)
        assert end_of(job) == (0, "resumed\n", "")


def test_an_ignored_signal_stays_ignored():
    with nothing_left():
        job, _ = start_job(*WAITS, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
        pid_of_supervisor()
        for pid in processes():
            os.kill(pid, signal.SIGHUP)
        assert end_of(job) == (0, "", "")


def test_the_command_reads_the_terminal_and_gets_ctrl_c_once():
    with nothing_left():
        pid, terminal = pty.fork()
        if pid == 0:
            os.execvp("cuevctl", ["cuevctl", "run", *python(COUNTS.format('print("read", input())'))])
        screen = b""

        def read_until(text):
            nonlocal screen
            while text not in screen:
                screen += os.read(terminal, 1024)

        os.write(terminal, b"a line\n")
        read_until(b"read a line")
        with supervisor_stopped():
            os.write(terminal, b"\x03")
            read_until(b"interrupted")
        os.kill(pid, signal.SIGTERM)
        read_until(b"done")
        assert (screen.count(b"interrupted"), os.waitpid(pid, 0)[1]) == (1, 0)


@pytest.mark.slow
def test_what_the_command_leaves_running_is_ended_however_it_hides():
    script = """
        setsid -f sleep 600
        sh -c 'trap "" TERM; exec sleep 600' &
        sh -c 'trap "echo saved; exit" TERM; kill -STOP $$; sleep 600' &
        echo $!; cat
    """
    with nothing_left():
        job, [suspended] = start_job("sh", "-c", script)
        wait_until(lambda: state_of(suspended) == "T" and list(processes().values()).count("sleep") == 2)
        assert end_of(job) == (0, "saved\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["cuevctl", "its group", "cuev-supervisor"])
def test_nothing_is_left_when_it_is_killed(victim):
    with nothing_left():
        job, _ = start_job("sh", "-c", "setsid -f sleep 600; echo ready; exec sleep 600", start_new_session=True)
        victims = {"cuevctl": job.pid, "its group": -job.pid, "cuev-supervisor": pid_of_supervisor()}
        os.kill(victims[victim], signal.SIGKILL)
        status, _, errors = end_of(job)
        if victim == "cuev-supervisor":
            assert (status, "supervisor ended with 137" in errors, leftovers()) == (125, True, [])
        wait_until(lambda: leftovers() == [])


@pytest.mark.slow
def test_a_killed_supervisor_spares_what_the_callers_shell_had_started():
    with nothing_left():
        script = "sleep 600 >/dev/null & exec cuevctl run sh -c 'echo; exec cat'"
        with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
            shell.stdout.readline()
            os.kill(pid_of_supervisor(), signal.SIGKILL)
            assert shell.wait(TIMEOUT) == 125
        os.kill(pid_of("sleep"), signal.SIGKILL)
        wait_until(lambda: not processes())


@pytest.mark.cuda
def test_the_next_job_clears_up_after_one_whose_every_process_was_killed():
    with nothing_left() as folder:
        (folder / "cuev-run-output").mkdir()
        living, [living_socket, _] = start_job(*WAITS)
        pid_of_supervisor()
        spared = processes()
        job, [socket, _] = start_job(*WAITS)
        ctl("create", "on-gpu", "--device", 0, "--socket", socket)
        daemon = ctl_json("status", "--socket", socket)["daemons"][0]["pid"]
        [drivers_file] = Path("/dev/shm").glob(f"cuda.shm.{os.geteuid():x}.{daemon:x}.*")
        victims = processes().keys() - spared.keys()
        for pid in victims:
            os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: all(state_of(pid) == "T" for pid in victims))
        # Parents last, since the kernel wakes a stopped process that has lost its parent.
        supervisor = parent_of(daemon)
        for pid in [*(victims - {supervisor, job.pid}), supervisor, job.pid]:
            os.kill(pid, signal.SIGKILL)
        end_of(job)
        wait_until(lambda: not any(has_threads(pid) for pid in victims))
        assert Path(socket).exists()
        assert run("true").returncode == 0
        assert (Path(socket).parent.exists(), drivers_file.exists()) == (False, False)
        assert is_listening(living_socket)
        assert end_of(living) == (0, "", "")
        (folder / "cuev-run-output").rmdir()


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def has_threads(pid):
    try:
        return state_of(pid) != "Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.slow
def test_a_daemon_that_the_job_starts_in_place_of_a_killed_one_ends_too():
    with nothing_left():
        os.environ["CUEV_AUTOSTART"] = "1"
        job, _ = start_job(
            *python("print('ready'); sys.stdin.read(); import cuev; cuev.create_counter('a', keep=True)")
        )
        os.kill(daemon := pid_of("cuevd"), signal.SIGKILL)
        wait_until(lambda: not has_threads(daemon))
        assert end_of(job) == (0, "", "")


@pytest.mark.slow
def test_the_ranks_of_torchrun_share_the_daemon_inside_a_slurm_step(tmp_path):
    require("torch")
    (script := tmp_path / "rank.py").write_text(
        "import os, cuev\n"
        "rank = int(os.environ['RANK'])\n"
        "cuev.create_counter(f'from{rank}', keep=True).record()\n"
        "cuev.open_event(f'from{1 - rank}').synchronize(1)\n"
    )
    with nothing_left():
        os.environ.update(SLURM_JOB_ID="7", SLURM_STEP_ID="0")
        torchrun = [python("")[0], "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        job = subprocess.run(["cuevctl", "run", "--", *torchrun, "--nproc-per-node=2", script], timeout=2 * TIMEOUT)
        assert job.returncode == 0
