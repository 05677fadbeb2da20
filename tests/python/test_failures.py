"""An exception that ends a producer is a death to its waiters, and they learn its type."""

import multiprocessing
import subprocess
import sys

import pytest

import cuev
from helpers import START_METHODS, TIMEOUT, ctl_json, run_python, start, wait_until

pytestmark = pytest.mark.usefixtures("daemon")

OPENINGS = {
    "global": "event = cuev.open_event('event'); event.record(); {end}",
    "local": "def main():\n event = cuev.open_event('event'); event.record(); {end}\nmain()",
    "with": "with cuev.open_event('event') as event: event.record(); {end}",
}


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize(("end", "cause"), [("1 / 0", "ZeroDivisionError"), ("raise KeyboardInterrupt", "Keyboard")])
def test_an_uncaught_exception_is_a_death(opening, end, cause):
    event = cuev.create_counter("event")
    assert run_python("import cuev\n" + OPENINGS[opening].format(end=end)).returncode != 0
    with pytest.raises(cuev.PeerLost, match=f"failed with {cause}"):
        event.synchronize(2, timeout=TIMEOUT)
    assert event.query(1)


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize("end", ["pass", "raise SystemExit(0)"])
def test_any_other_end_is_a_close(opening, end):
    event = cuev.create_counter("event")
    assert run_python("import cuev\n" + OPENINGS[opening].format(end=end)).returncode == 0
    with pytest.raises(cuev.Closed):
        event.synchronize(2, timeout=TIMEOUT)


def record_and_fail(name):
    event = cuev.open_event(name)
    event.record()
    raise OSError


@pytest.mark.parametrize("method", START_METHODS)
def test_so_is_one_in_a_child(method):
    event = cuev.create_counter("event")
    start(record_and_fail, "event", method=method).join(TIMEOUT)
    with pytest.raises(cuev.PeerLost, match="failed with OSError"):
        event.synchronize(2, timeout=TIMEOUT)


def test_even_if_the_child_imports_cuev_late():
    event = cuev.create_counter("event")
    source = "import cuev; event = cuev.open_event('event'); event.record(); [][0]"
    child = multiprocessing.get_context("spawn").Process(target=exec, args=(source, {}))
    child.start()
    with pytest.raises(cuev.PeerLost, match="failed with IndexError"):
        event.synchronize(2, timeout=TIMEOUT)
    child.join(TIMEOUT)


@pytest.mark.parametrize("opening", ["producer = channel.producer()\nif True:", "with channel.producer() as producer:"])
def test_a_channels_consumer_gets_what_was_published_and_then_the_type(opening):
    consumer = cuev.create_channel("channel", 8).consumer()
    run_python(f"import cuev\nchannel = cuev.open_channel('channel')\n{opening} producer.acquire().publish(); {{}}[0]")
    consumer.receive(timeout=TIMEOUT).release()
    with pytest.raises(cuev.PeerLost, match="failed with KeyError"):
        consumer.receive(timeout=TIMEOUT)


def test_a_relay_that_dies_of_peer_lost_passes_on_who_died_first():
    first, second = cuev.create_counter("first"), cuev.create_counter("second")
    source = start(record_and_fail, "first")
    source.join(TIMEOUT)
    run_python("import cuev; own = cuev.open_event('second'); own.record(); cuev.open_event('first').synchronize(2)")
    with pytest.raises(cuev.PeerLost, match=f"failed with PeerLost for pid {source.pid} "):
        second.synchronize(2, timeout=TIMEOUT)
    assert first.query(1)


@pytest.mark.parametrize("command", [["make_batches.py"], ["-m", "make_batches"]])
def test_a_program_is_named_after_its_script(tmp_path, command):
    event = cuev.create_counter("event")
    source = "import cuev, signal; event = cuev.open_event('event'); event.record(); signal.pause()"
    (tmp_path / "make_batches.py").write_text(source)
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path) as process:
        try:
            wait_until(lambda: event.issued == 1)
            assert "make_batches.py" in str(ctl_json("status"))
        finally:
            process.kill()
    with pytest.raises(cuev.PeerLost, match=r"\(make_batches\.py\)"):
        event.synchronize(2, timeout=TIMEOUT)
