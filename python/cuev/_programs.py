"""The commands that pip installs. Each replaces itself with the program inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _run(name: str) -> NoReturn:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(Path(__file__).with_name(name))
    os.execv(program, [program, *sys.argv[1:]])


def daemon() -> NoReturn:
    _run("cuevd")


def control() -> NoReturn:
    _run("cuevctl")


def demo() -> NoReturn:
    _run("cuev-ipc-demo")
