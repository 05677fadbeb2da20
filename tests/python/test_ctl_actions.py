"""The commands of `cuevctl` that scripts use, and their exit codes."""

import json
import subprocess

import pytest

import cuev
import driver
from helpers import TIMEOUT, ctl, ctl_json, stopped, wait_until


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
