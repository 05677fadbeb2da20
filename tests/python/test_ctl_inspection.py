"""What `cuevctl status`, `list` and `top` show."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

import cuev
from helpers import SPECIAL_CHARACTERS, TIMEOUT, ctl, ctl_json, finish, start, wait_until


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
    assert ctl_json("list") == {"events": [], "buffers": [], "channels": [], "queues": []}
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
    packaged = Path(cuev.__file__).with_name("cuevctl")
    return (packaged if packaged.exists() else Path(shutil.which("cuevctl"))).parent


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
