"""A shared loader's waits and errors speak of loaders, trainers and epochs."""

import itertools
import os

import pytest
from forked import redirect_errors
from sharing import NAME, attach, start_server, start_trainer

import cuev
from helpers import finish, start, wait_until

LOADER = f'loader "{NAME}"'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("taken", "task", "epoch"),
    [(0, "begin", 0), (1, "go on from the first batch of", 0), (3, "take the next batch of", 0), (21, "begin", 1)],
)
def test_the_long_wait_line_says_who_has_yet_to_do_what(tmp_path, taken, task, epoch):
    log = log_long_waits(tmp_path)
    server, other = start_server("cpu", consumers=2, epochs=2), start_trainer("cpu", [0, 1])
    with attach("cpu") as loader:
        batches = iter(loader)
        list(itertools.islice(batches, taken))
        wait_until(lambda: f"the trainer with pid {os.getpid()} to {task} epoch {epoch} of {LOADER}" in log.read_text())
        wait_until(lambda: f"the next batch of epoch {epoch} of {LOADER}" in log.read_text())
    finish(other)
    finish(server)
    assert "channel" not in log.read_text()


def test_the_wait_for_trainers_names_one_that_has_gone(tmp_path):
    log = log_long_waits(tmp_path)
    server = start_server("cpu", consumers=3)
    finish(gone := start(attach, "cpu"))
    awaited = f"2 more of its 3 trainers to attach to {LOADER} (the trainer with pid {gone.pid} came and went)"
    wait_until(lambda: awaited in log.read_text())
    server.kill()


def test_a_server_that_is_killed_in_an_epoch_is_lost_and_no_channel_is():
    server = start_server("cpu")
    batches = iter(attach("cpu"))
    list(itertools.islice(batches, 3))
    server.kill()
    with pytest.raises(cuev.PeerLost, match=f"{LOADER} in epoch 0.*the server, pid {server.pid}") as caught:
        list(batches)
    assert "channel" not in str(caught.value)


def log_long_waits(folder):
    os.environ["CUEV_WARN_AFTER"] = "0.7"
    return redirect_errors(folder / "log")
