"""A stand-in for nvidia-cuda-mps-control, with the answers that the one of driver 580 gives.

The daemon is its own server. The simulated driver reads `gpus` in its folder, and makes `client.PID` there for a
context. Each command that changes something is added to the file that FAKE_MPS_LOG names.
"""

import os
import signal
import sys
import time
from pathlib import Path


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def serve(folder):
    failure = os.environ.get("FAKE_MPS_FAILURE")
    print(f"a line of the log about {failure}", flush=True)
    if failure == "exits":
        sys.exit(3)
    if failure != "unused":
        (folder / "gpus").write_text("0" if failure == "one-gpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
    (folder / "starting").write_text(str(os.getpid()))
    if failure != "hangs":
        (folder / "nvidia-cuda-mps-control.pid").write_text(str(os.getpid()))
        (folder / "starting").rename(folder / "control")
    signal.pause()


def answer(folder, words):
    server = int((folder / "control").read_text())
    if not is_alive(server):
        sys.exit("Cannot find MPS control daemon process")

    def clients():
        return [file.suffix[1:] for file in folder.glob("client.*") if is_alive(file.suffix[1:])]

    if words == ["get_server_list"]:
        print(server)
    elif words == ["get_client_list", str(server)]:
        print(*clients(), sep="\n")
    elif words[:2] == ["terminate_client", str(server)] and words[2] in clients():
        log(f"terminated {words[2]}")
        print(0)
    elif words == ["quit"]:
        while clients():
            time.sleep(0.01)
        log("quit")
        os.kill(server, signal.SIGKILL)
    else:
        print(201)


def log(line):
    with Path(os.environ["FAKE_MPS_LOG"]).open("a") as file:
        print(line, file=file)


def main():
    folder = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    if sys.argv[1:] == ["-f"]:
        serve(folder)
    else:
        answer(folder, sys.stdin.readline().split())


def install(folder):
    """Puts it on the PATH. Returns a function that gives the lines of its log."""
    program, record = Path(folder, "nvidia-cuda-mps-control"), Path(folder, "log")
    program.write_text(f"#!{sys.executable} -IS\n{Path(__file__).read_text()}\nmain()\n")
    program.chmod(0o755)
    record.touch()
    os.environ.update(PATH=f"{folder}:{os.environ['PATH']}", FAKE_MPS_LOG=str(record))
    return lambda: record.read_text().splitlines()
