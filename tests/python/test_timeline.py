import asyncio
import json
import os
import shutil
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

import cuev
from driver import Stream
from helpers import ask, ctl, finish, run_python, start, wait_until


def joined(folder):
    """The slices and arrows, by the rules of the Trace Event Format, which it checks on the way."""
    output = folder / "run.json"
    summary = ask("trace", folder, "-o", output)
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
    wait_until(lambda: len(ask("why")["waits"]) == 5)
    with pytest.raises(TimeoutError):
        event.synchronize(timeout=0.001)
    for each in (event, event, other):
        each.record()
    for waiter in waiters:
        finish(waiter)
    doomed.kill()

    slices, arrows, summary = joined(tmp_path / "new")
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
    wait_until(lambda: ask("why")["waits"])
    producer.acquire().publish()
    producer.acquire().publish()
    producer.close()
    finish(consumer)
    assert ((os.getpid(), "record batches#ready", 1), (consumer.pid, "wait batches#ready", 1)) in [
        (brief(record), brief(wait)) for record, wait in joined(tmp_path)[1]
    ]


@pytest.mark.cuda
def test_streams_records_and_waits_are_traced(daemon, tmp_path):
    os.environ["CUEV_TRACE"] = str(tmp_path)
    event = cuev.create_event("event", device=0)
    event.wait(Stream(), event.record(Stream()))
    assert [(record["name"], wait["name"]) for record, wait in joined(tmp_path)[1]] == [("record event", "block event")]


def test_files_of_format_1_still_open_despite_a_cut_line_and_a_shared_pid(tmp_path):
    shutil.copytree(Path(__file__).with_name("timeline_v1"), tmp_path, dirs_exist_ok=True)
    _, [(record, wait)], summary = joined(tmp_path)
    assert (record["name"], wait["name"], wait["dur"]) == ("record ready", "synchronize ready", 5.0)
    assert record["pid"] != wait["pid"]
    assert summary["skipped_lines"] == 1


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
