import contextlib
import ctypes
import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

import cuev
import driver
from helpers import TIMEOUT, ctl, ctl_json, finish, is_listening, start, wait_until

SPECIAL_CHARACTERS = 'a"b\\x\u202eé{}'
CLONE_NEWUSER = 0x10000000


@contextlib.contextmanager
def stopped(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T")
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


def test_status_shows_the_daemon_its_clients_and_its_limits(daemon):
    held = cuev.create_counter(), cuev.create_buffer(None, 8)
    token = held[0].share()
    [status] = ctl_json("status")["daemons"]
    assert (status["version"], status["pid"], status["gpus"]) == (cuev.__version__, daemon.pid, [])
    assert [(each["pid"], each["holds"], each["state"]) for each in status["clients"]] == [(os.getpid(), 2, "running")]
    used = {each["what"]: each["used"] for each in status["limits"]}
    assert used == {"events": 1, "open_events": 1, "clients": 1, "buffers": 1, "tokens": 1}
    assert f"pid {daemon.pid}, up " in ctl("status")
    cuev.open_event(token)


@pytest.mark.cuda
def test_status_and_list_show_what_is_on_a_gpu(daemon):
    held = cuev.create_event("event", device=0), cuev.create_buffer("buffer", 4096, device=0)
    [gpu] = ctl_json("status")["daemons"][0]["gpus"]
    assert (gpu["ipc_events"], gpu["ipc_limit"], gpu["buffer_bytes"]) == (1, 4096, 4096)
    listing = ctl_json("list")
    assert [(each["kind"], each["gpu"]) for each in listing["events"]] == [("ipc", gpu["uuid"])]
    assert listing["buffers"][0]["gpu"] == gpu["uuid"]
    assert ctl("record", held[0].name) == "1\n"
    assert held[0].completed == 1


def test_list_shows_tickets_holders_and_waiters(daemon):
    assert ctl_json("list") == {"events": [], "buffers": [], "channels": []}
    event = cuev.create_counter("event")
    event.record()
    channel = cuev.create_channel("channel", 100, slots=3)
    producer, consumer = channel.producer(), channel.consumer()
    for _ in range(2):
        producer.acquire().publish()
    consumer.receive().release()
    waiter = start(event.synchronize, 2)
    wait_until(lambda: ctl_json("list")["events"][0]["waiters"])

    listing = ctl_json("list")
    [row] = listing["events"]
    assert [row[key] for key in ("name", "kind", "issued", "completed", "state")] == ["event", "counter", 1, 1, "open"]
    assert {each["pid"]: each["recorder"] for each in row["holders"]} == {os.getpid(): True, waiter.pid: False}
    assert [(each["pid"], each["ticket"]) for each in row["waiters"]] == [(waiter.pid, 2)]
    [row] = listing["channels"]
    assert [row[key] for key in ("name", "mode", "slots", "slot_bytes", "issued")] == ["channel", "queue", 3, 100, 2]
    assert (row["producer"]["pid"], row["consumers"][0]["released"]) == (os.getpid(), 1)
    holders = ",".join(map(str, sorted([os.getpid(), waiter.pid])))
    assert ctl("list").splitlines()[1].split() == ["event", "counter", "-", "1", "1", "open", holders, str(waiter.pid)]
    event.record()
    finish(waiter)


def test_list_is_not_bound_by_the_size_of_a_message(daemon):
    events = [cuev.create_counter(f"{number:0200}") for number in range(2000)]
    assert [row["name"] for row in ctl_json("list")["events"]] == [event.name for event in events]


def test_names_and_programs_stay_inert(daemon):
    event = cuev.create_counter(SPECIAL_CHARACTERS)
    with subprocess.Popen(["\x1b[31m", "wait", SPECIAL_CHARACTERS], executable=Path(cuev_bin(), "cuevctl")) as waiter:
        wait_until(lambda: ctl_json("why")["waits"])
        for command in ("status", "list", "why", "metrics"):
            assert not {"\x1b", "\u202e"} & set(ctl(command))
            assert ctl(command, "--json").isascii()
        assert ctl_json("list")["events"][0]["name"] == SPECIAL_CHARACTERS
        assert ctl_json("why")["waits"][0]["program"] == "\x1b[31m"
        event.record()
    assert waiter.returncode == 0
    assert "\x1b" not in ctl("list", "\x1b[31m", code=2) + ctl("create", "\x1b[31m", code=2)


def test_list_shows_each_role_of_a_process_once_and_as_text(daemon):
    odd = SPECIAL_CHARACTERS + "\x1b[2J\nnext"
    channels = [cuev.create_channel(name, 8) for name in "abc"]
    producers = [channel.producer() for channel in channels]
    assert "ROLE" not in ctl("list")
    for producer, role in zip(producers, (odd, "server", "server"), strict=True):
        producer._describe(role, odd)
    wait_until(lambda: sorted(ctl_json("list")["channels"][2]["producer"]["roles"]) == [odd, "server"])
    rows = [line.split() for line in ctl("list").partition("ROLE\n")[2].splitlines()]
    assert [(row[0], row[-1]) for row in rows] == [
        (str(os.getpid()), r'a"b\\x\xe2\x80\xaeé{}\x1b[2J\nnext'),
        (str(os.getpid()), "server"),
    ]
    with cuev.Pollable(consumer := channels[0].consumer()), consumer:
        [wait] = ctl_json("why")["waits"]
        assert wait["awaited"] == odd
        # The process waits for itself, which is pointed out once it has lasted a while.
        [line] = [line for line in ctl("why").splitlines() if not line.startswith("Possible deadlock")]
        assert line.count(r"\x1b[2J\nnext") == 2
        assert not {"\x1b", "\u202e"} & set(line)


def cuev_bin():
    """The folder of the programs themselves, which pip puts behind scripts."""
    packaged = Path(cuev.__file__).with_name("bin")
    return packaged if packaged.exists() else Path(shutil.which("cuevctl")).parent


@pytest.mark.slow
def test_top_puts_the_busiest_first_with_its_rate(daemon):
    idle, busy = cuev.create_counter("a-idle"), cuev.create_counter("b-busy")
    idle.record()

    def record_for_ever():
        while True:
            busy.record()

    recorder = start(record_for_ever)
    busy.synchronize()
    frames = [json.loads(line) for line in ctl("top", "--json", "--count", 2, "--interval", 0.5).splitlines()]
    recorder.kill()
    assert [row["name"] for row in frames[1]["events"]] == ["b-busy", "a-idle"]
    recorded = frames[1]["events"][0]["completed"] - frames[0]["events"][0]["completed"]
    assert 0 < frames[1]["events"][0]["rate"] <= recorded / 0.5
    assert frames[1]["events"][1]["rate"] == 0

    screen, terminal = pty.openpty()
    subprocess.run(["cuevctl", "top", "--count", "1", "--interval", "0.01"], stdout=terminal, check=True)
    assert os.read(screen, 4096).startswith(b"\x1b[H\x1b[2JEVENT")


def test_top_and_metrics_single_out_the_consumer_that_holds_up_a_channel(daemon):
    channel = cuev.create_channel("frames", 8, slots=1)
    producer, slow = channel.producer(), channel.consumer()
    quick = start(lambda: [message.release() for message in channel.consumer()])
    producer.wait_for_consumers(2, timeout=TIMEOUT)
    producer.acquire().publish()
    slow.receive().release()
    producer.acquire().publish()

    def consumers():
        [row] = ctl_json("top", "--count", 1, "--interval", 0.01)["channels"]
        return {
            each["pid"]: (each["released"], each["rate"], each["holding_up_seconds"] > 0) for each in row["consumers"]
        }

    with cuev.Pollable(producer):
        wait_until(lambda: consumers() == {os.getpid(): (1, 0, True), quick.pid: (2, 0, False)})
        lines = ctl("top", "--count", 1, "--interval", 0.01).partition("CONSUMER OF")[2].splitlines()[1:3]
        cells = {int(line.split()[1]): (line.split()[3], line.split()[-1]) for line in lines}
        assert cells == {os.getpid(): ("1", "s"), quick.pid: ("2", "-")}
        families = {family["name"]: family["samples"] for family in ctl_json("metrics")["metrics"]}

    def by_pid(name):
        return {int(sample["labels"]["pid"]): sample["value"] for sample in families[name]}

    assert by_pid("cuev_consumer_released_total") == {os.getpid(): 1, quick.pid: 2}
    assert [pid for pid, seconds in by_pid("cuev_consumer_holding_up_seconds").items() if seconds] == [os.getpid()]
    producer.close()
    finish(quick)


def test_a_script_creates_records_waits_and_removes(daemon):
    with subprocess.Popen(["cuevctl", "wait", "step", "2"], stdout=subprocess.PIPE, text=True) as waiter:
        wait_until(lambda: ctl_json("why")["waits"])
        assert ctl("create", "step") == ""
        assert [ctl("record", "step"), ctl_json("record", "step")["ticket"]] == ["1\n", 2]
        assert waiter.communicate(timeout=TIMEOUT)[0] == "2\n"
    assert ctl("wait", "step") == "2\n"
    ctl("create", "step", "--exist-ok")
    ctl("remove", "step")
    wait_until(lambda: not ctl_json("list")["events"])


@pytest.mark.slow
def test_each_failure_has_its_own_exit_code(daemon):
    ctl("create", "step")
    for bad in (["wait", "step", "-1"], ["wait", "step", "--timeout", "nan"], ["create", ""], ["nonsense"], []):
        ctl(*bad, code=2)
    assert 'did you mean "step"?' in ctl("record", "stpe", code=4)
    ctl("break", "missing", code=4)
    ctl("why", 1, code=4)
    ctl("create", "step", code=5)
    assert "after 0.25 s" in ctl("wait", "step", "--timeout", 0.25, code=6)
    with subprocess.Popen(["cuevctl", "wait", "step", "--json"], stdout=subprocess.PIPE) as waiter:
        wait_until(lambda: ctl_json("list")["events"][0]["waiters"])
        ctl("break", "step")
        assert json.load(waiter.stdout)["error"] == "peer_lost"
    assert waiter.returncode == 7
    held = cuev.create_counter("piped"), cuev.create_buffer("buffer", 8)
    ctl("record", held[0].name)
    ctl("wait", "piped", 2, code=8)
    assert "it is a buffer" in ctl("break", "buffer", code=2)
    with stopped(daemon):
        assert f"pid {daemon.pid}, did not answer" in ctl("status", "--timeout", 1, code=6)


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


@pytest.mark.cuda
def test_a_record_behind_a_pending_one_reports_the_timeout_that_it_was_given(daemon):
    event, stream = cuev.create_counter("step"), driver.Stream()
    gate = stream.hold()
    event.record(stream)
    assert "after 0.25 s" in ctl("record", "step", "--timeout", 0.25, code=6)
    gate.open()
    stream.finish()


def test_break_reaches_an_event_whose_name_has_gone(daemon):
    with cuev.create_counter("sent") as sent:
        token = sent.share()
    event = cuev.open_event(token)
    ctl("break", "sent")
    with pytest.raises(cuev.PeerLost, match="broke it"):
        event.query()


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


@pytest.mark.slow
def test_finds_the_daemons_of_slurm_jobs():
    group = os.getegid()
    folder = enter_user_namespace()
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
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
