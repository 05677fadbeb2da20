"""`cuevctl run` for a block of Python. `tools/ctl/run/serve_parent.cpp` is the other half."""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from . import _native
from ._errors import DaemonLost, Error, InvalidArgument

_MPS_FOLDER = "CUDA_MPS_PIPE_DIRECTORY"
# Those that keep an MPS server until this process ends. Python would warn if it collected one.
_lasting: list["subprocess.Popen[bytes]"] = []


def _start_supervisor(mps: bool) -> "subprocess.Popen[bytes]":
    program = shutil.which("cuevctl", path=Path(__file__).parent) or shutil.which("cuevctl")
    if program is None:
        raise DaemonLost("cannot find cuevctl; install it with the package, or put it on the PATH")
    command = [program, "run", "--json", "--for-parent", str(os.getpid()), *(["--mps"] if mps else [])]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def _read_settings(supervisor: "subprocess.Popen[bytes]") -> dict[str, str]:
    assert supervisor.stdout is not None
    answer = json.loads(supervisor.stdout.readline() or '{"message": "cuevctl has ended"}')
    if "settings" not in answer:
        raise Error(answer["message"])
    settings: dict[str, str] = answer["settings"]
    return settings


def _stop(supervisor: "subprocess.Popen[bytes]", uses_mps: bool) -> bool:
    """Returns whether its MPS server stays."""
    assert supervisor.stdin is not None
    assert supervisor.stdout is not None
    with supervisor.stdin, supervisor.stdout:
        with contextlib.suppress(BrokenPipeError):
            supervisor.stdin.write(b"k" if uses_mps else b"e")
        keeps_mps = any("keeps_mps" in json.loads(line) for line in supervisor.stdout)
    if keeps_mps:
        _lasting.append(supervisor)
    else:
        supervisor.wait()
    return keeps_mps


@contextlib.contextmanager
def private_daemon(*, mps: bool = False) -> Iterator[str]:
    """Gives the block, and the processes that it starts, a daemon of their own. Yields the daemon's socket.

    With `mps`, they also share the GPU through NVIDIA's Multi-Process Service, which must come before this process
    first uses CUDA. If a process still uses the private MPS server when the block ends, the server stays until this
    process exits.
    """
    owner, is_too_late = os.getpid(), _native.has_started_cuda()
    earlier: dict[str, str | None] = {}
    supervisor = _start_supervisor(mps)
    try:
        settings = _read_settings(supervisor)
        if is_too_late and _MPS_FOLDER in settings:
            raise InvalidArgument(
                "this process has started CUDA, and so can no longer use MPS; enter private_daemon before the first "
                "use of CUDA, which torch.cuda.is_available() is too, or start the program with `cuevctl run --mps`"
            )
        earlier = {name: os.environ.get(name) for name in settings}
        os.environ.update(settings)
        yield settings["CUEV_SOCKET"]
    finally:
        if os.getpid() == owner:
            keeps_mps = False
            try:
                keeps_mps = _stop(supervisor, _MPS_FOLDER in earlier and _native.has_started_cuda())
            finally:
                if earlier and supervisor.returncode not in (0, None):  # it was killed
                    shutil.rmtree(Path(settings["CUEV_SOCKET"]).parent, ignore_errors=True)
                for name, value in earlier.items():
                    if keeps_mps and name.startswith("CUDA_"):
                        continue  # so that later processes share the GPU with this one
                    if value is None:
                        os.environ.pop(name, None)
                    else:
                        os.environ[name] = value
