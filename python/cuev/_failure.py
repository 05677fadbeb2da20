"""Makes an uncaught exception a death, where it would otherwise close events as cleanly as a return."""

import atexit
import functools
import multiprocessing
import re
import sys
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from . import _native
from ._errors import PeerLost
from ._wrapping import wrap


def cause_of(error: BaseException | None) -> bytes | None:
    """What waiters are told, or None if this is no failure."""
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return None
    if isinstance(error, SystemExit):
        error = error.__context__ or error  # as torch.multiprocessing.spawn ends a child
    processes = re.findall(r"pid \d+ \([^)]*\)", str(error)) if isinstance(error, PeerLost) else []
    return " for ".join([type(error).__name__, *processes[-1:]]).encode(errors="backslashreplace")


def _report(error: BaseException | None) -> None:
    if (cause := cause_of(error)) is not None:
        _native.report_failure(cause)


def _report_last_error() -> None:
    """Its traceback has kept the failed frames' events open. Prompts and test runners set these variables too."""
    last = getattr(sys, "last_traceback", None)
    if last is not None and last.tb_frame.f_back is None and not hasattr(sys, "ps1"):
        _report(sys.last_value)


def _run_and_report(run: Callable[[], None]) -> None:
    try:
        run()
    except BaseException as error:
        _report(error)
        raise


def _bootstrap_child(bootstrap: Callable[..., Any], process: Any, *arguments: Any, **options: Any) -> Any:
    """`multiprocessing` catches a child's exception, and has no hook for it."""
    process.run = functools.partial(_run_and_report, process.run)
    return bootstrap(process, *arguments, **options)


def _print_exception(print_exc: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """In a child that is already running, all that is left to see is the printing of its traceback."""
    if sys._getframe(2).f_globals.get("__name__") == BaseProcess.__module__:
        _report(sys.exc_info()[1])
    print_exc(*arguments, **options)


def install() -> None:
    atexit.register(_report_last_error)
    wrap(BaseProcess, "_bootstrap", _bootstrap_child)
    if multiprocessing.parent_process() is not None:
        wrap(traceback, "print_exc", _print_exception)
