"""Does in a fork what would take a new interpreter, which needs seconds to import PyTorch."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def run_benchmark(name, *arguments):
    """As `python -m`. Returns what it prints, and fails the test if it exits with an error."""
    sys.path.insert(0, str(ROOT / "bench"))
    sys.argv[1:] = map(str, arguments)
    try:
        with contextlib.redirect_stdout(output := io.StringIO()):
            runpy.run_module(name, run_name="__main__", alter_sys=True)
    finally:
        print(output.getvalue())
    return output.getvalue()


def redirect_errors(path):
    """Python's and the library's, in this process and those that it forks."""
    with path.open("a") as log:
        os.dup2(log.fileno(), 2)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    return path
