import asyncio
import json
import os
import shutil
import subprocess
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

import cuev
from driver import Stream
from helpers import ctl, ctl_json, finish, run_python, start, wait_until

OLD = Path(__file__).with_name("timeline_v1")


def merge_trace(folder):
    """The slices and arrows, by the rules of the Trace Event Format, which it checks on the way."""
    output = folder / "run.json"
    summary = ctl_json("trace", folder, "-o", output)
    entries = json.loads(output.read_text())["traceEvents"]
    threads, flows = defaultdict(list), defaultdict(dict)
    for entry in entries:
        assert entry["ph"] in "MXBsf"
        if entry["ph"] in "XB":
            entry["end"] = entry["ts"] + entry.get("dur", float("inf"))
            threads[entry["pid"], entry["tid"]].append(entry)
        elif entry["ph"] != "M":
            assert flows[entry["cat"], entry["name"], entry["id"]].setdefault(entry["ph"], entry) is entry
    for slices in threads.values():
        assert all(one["end"] <= other["ts"] for one, other in pairwise(slices))

    def around(point):
        [enclosing] = [each for each in threads[point["pid"], point["tid"]] if each["ts"] <= point["ts"] <= each["end"]]
        return enclosing

    assert all(flow["s"]["ts"] < flow["f"]["ts"] and flow["f"]["bp"] == "e" for flow in flows.values())
    arrows = [(around(flow["s"]), around(flow["f"])) for flow in flows.values()]
    assert summary["arrows"] == len(arrows)
    return [each for slices in threads.values() for each in slices], arrows, summary


def brief(entry):
    return entry["pid"], entry["name"], entry["args"].get("ticket")


def test_an_arrow_goes_from_each_record_to_the_waits_that_it_ended(daemon, tmp_path):
    os.environ["CUEV_TRACE"] = str(tmp_path / "new")
    name = 'odd "name" \\'
    event, other = cuev.create_counter(name), cuev.create_counter("other")

    async def wait_for_both():
        await asyncio.gather(event.synchronize_async(2), other.synchronize_async(1))

    waiters = [start(event.synchronize, 1), start(event.synchronize, 2), start(lambda: asyncio.run(wait_for_both()))]
    doomed = start(event.synchronize, 3)
    wait_until(lambda: len(ctl_json("why")["waits"]) == 5)
    with pytest.raises(TimeoutError):
        event.synchronize(timeout=0.001)
    for each in (event, event, other):
        each.record()
    for waiter in waiters:
        finish(waiter)
    doomed.kill()

    slices, arrows, summary = merge_trace(tmp_path / "new")
    me = os.getpid()
    assert {(brief(record), brief(wait)) for record, wait in arrows} == {
        ((me, f"record {name}", 1), (waiters[0].pid, f"synchronize {name}", 1)),
        ((me, f"record {name}", 2), (waiters[1].pid, f"synchronize {name}", 2)),
        ((me, f"record {name}", 2), (waiters[2].pid, f"poll {name}", 2)),
        ((me, "record other", 1), (waiters[2].pid, "poll other", 1)),
    }
    outcomes = {each["pid"]: each["args"]["outcome"] for each in slices if each["args"]["outcome"] != "ok"}
    assert outcomes == {me: "given up or failed", doomed.pid: "unfinished"}
    assert (summary["processes"], summary["records"], summary["waits"]) == (5, 3, 6)


def test_a_channels_waits_lead_back_to_the_other_end(daemon, tmp_path):
    os.environ["CUEV_TRACE"] = str(tmp_path)
    channel = cuev.create_channel("batches", 8, slots=1)
    producer = channel.producer()
    consumer = start(lambda: [message.ticket for message in channel.consumer()])
    wait_until(lambda: ctl_json("why")["waits"])
    producer.acquire().publish()
    producer.acquire().publish()
    producer.close()
    finish(consumer)
    assert ((os.getpid(), "record batches#ready", 1), (consumer.pid, "wait batches#ready", 1)) in [
        (brief(record), brief(wait)) for record, wait in merge_trace(tmp_path)[1]
    ]


@pytest.mark.cuda
def test_streams_records_and_waits_are_traced(daemon, tmp_path):
    os.environ["CUEV_TRACE"] = str(tmp_path)
    event = cuev.create_event("event", device=0)
    event.wait(Stream(), event.record(Stream()))
    assert [(record["name"], wait["name"]) for record, wait in merge_trace(tmp_path)[1]] == [
        ("record event", "block event")
    ]


def test_files_of_format_1_still_open_despite_a_cut_line_and_a_shared_pid(tmp_path):
    shutil.copytree(OLD, tmp_path, dirs_exist_ok=True)
    _, [(record, wait)], summary = merge_trace(tmp_path)
    assert (record["name"], wait["name"], wait["dur"]) == ("record ready", "synchronize ready", 5.0)
    assert record["pid"] != wait["pid"]
    assert summary["skipped_lines"] == 1


def test_files_that_were_joined_read_as_they_do_apart(tmp_path):
    """The first of them ends in the middle of a line."""
    (tmp_path / "cuev-all.jsonl").write_bytes(b"".join(path.read_bytes() for path in sorted(OLD.iterdir())))
    apart = ctl("trace", OLD, "-o", "-")
    assert ctl("trace", tmp_path, "-o", "-") == apart
    assert ctl("trace", tmp_path / "cuev-all.jsonl", "-o", "-") == apart
    assert merge_trace(tmp_path)[2]["skipped_lines"] == 1


@pytest.mark.parametrize(("lost", "skipped", "outcome"), [(0, 0, "ok"), (1, 0, "ok"), (9, 1, "unfinished")])
def test_a_joined_process_keeps_its_own_spans_wherever_the_last_was_cut(tmp_path, lost, skipped, outcome):
    first = timeline([("a", 1, 0, 1, True)])
    second = timeline([("a", 1, 2, 3, False)], pid=8, program="odd {")
    (tmp_path / "cuev-all.jsonl").write_text(first[: len(first) - lost] + second)
    slices, _, summary = merge_trace(tmp_path)
    assert [(each["pid"], each["args"]["outcome"]) for each in slices] == [(7, outcome), (8, "given up or failed")]
    assert (summary["processes"], summary["skipped_lines"]) == (2, skipped)


def test_a_dash_is_standard_output(tmp_path):
    os.chdir(tmp_path)
    result = subprocess.run(["cuevctl", "trace", OLD, "-o", "-", "--json"], capture_output=True, check=True)
    assert not os.listdir()
    assert json.loads(result.stderr) == ctl_json("trace", OLD, "-o", "run.json") | {"output": "-"}
    assert result.stdout == Path("run.json").read_bytes()


def timeline(waits, pid=7, program="python", thread=7):
    """Each wait is its event's letter, its ticket, its start and end in milliseconds, and whether it succeeded."""
    lines = [{"name": program, "pid": pid, "type": "process", "version": 1}]
    for span, (name, ticket, begin, end, ok) in enumerate(waits, 1):
        event = {"table": 1, "object": ord(name)}
        lines.append({"type": "event", "name": name, **event})
        start = {"type": "begin", "span": span, "action": "wait", "thread": thread, "ticket": ticket, **event}
        lines.append({**start, "ns": begin * 10**6})
        if end is not None:
            lines.append({"type": "end", "span": span, "ns": end * 10**6, "ok": ok})
    return "".join(json.dumps(line) + "\n" for line in lines)


TAKING_TURNS = [("ab"[turn % 2], 1, 2 * turn, 2 * turn + 1, False) for turn in range(4)]


@pytest.mark.parametrize(
    ("waits", "thread", "shown"),
    [
        ([("a", 1, 0, 1, False), ("a", 1, 100, 101, False), ("a", 1, 102, 103, True)], 7, [("a", 0, 103, 3)]),
        ([("a", 1, 0, 1, False), ("a", 1, 2, None, False)], 7, [("a", 0, None, 2)]),
        ([("a", 1, 0, 1, False), ("a", 1, 101, 102, True)], 7, [("a", 0, 1, 1), ("a", 101, 1, 1)]),
        ([("a", 1, 0, 1, False), ("a", 2, 2, 3, True)], 7, [("a", 0, 1, 1), ("a", 2, 1, 1)]),
        ([("a", 1, 0, 1, True), ("a", 1, 2, 3, True)], 7, [("a", 0, 1, 1), ("a", 2, 1, 1)]),
        # A thread's slices must nest, while those of event loops get a row each.
        (TAKING_TURNS, 7, [("a", 0, 5, 2), ("b", 2, 1, 1), ("b", 6, 1, 1)]),
        (TAKING_TURNS, 0, [("a", 0, 5, 2), ("b", 2, 5, 2)]),
    ],
)
def test_only_attempts_at_one_wait_are_one_slice(tmp_path, waits, thread, shown):
    (tmp_path / "cuev-7.jsonl").write_text(timeline(waits, thread=thread))
    slices = [each for each in json.loads(ctl("trace", tmp_path, "-o", "-"))["traceEvents"] if each["ph"] != "M"]
    assert [
        (
            each["args"]["event"],
            each["ts"] / 1000,
            each.get("dur") and each["dur"] / 1000,
            each["args"].get("attempts", 1),
        )
        for each in slices
    ] == shown


def test_a_receive_that_keeps_timing_out_is_a_run_of_attempts(daemon, tmp_path):
    os.environ["CUEV_TRACE"] = str(tmp_path)
    consumer = cuev.create_channel("batches", 8).consumer()
    for _ in range(20):
        with pytest.raises(TimeoutError):
            consumer.receive(timeout=0.005)
    slices = merge_trace(tmp_path)[0]
    assert {brief(each) for each in slices} == {(os.getpid(), "wait batches#ready", 1)}
    assert max(each["args"].get("attempts", 1) for each in slices) > 1  # a busy machine may leave a long gap


def test_trouble_is_explained(daemon, tmp_path):
    assert "CUEV_TRACE" in ctl("trace", tmp_path, code=4)
    assert "No such file" in ctl("trace", tmp_path / "missing", code=4)
    kept = tmp_path / "cuev-1-a.jsonl"
    kept.write_text('{"type":"process","version":1,"pid":1}\n')
    assert "No space" in ctl("trace", tmp_path, "-o", "/dev/full", code=9)
    ctl("trace", tmp_path, "-o", kept, code=2)
    kept.write_text('{"type":"process","version":2,"pid":1}\n')
    assert "newer release" in ctl("trace", tmp_path, "-o", tmp_path / "run.json", code=2)

    os.environ["CUEV_TRACE"] = str(kept)
    job = run_python("import cuev; print([cuev.create_counter().record() for _ in range(2)])")
    assert (job.stdout, job.stderr.count("cannot write a trace")) == ("[1, 1]\n", 1)
