"""Reaching the daemon, and naming what it holds."""

import functools
import os
import sys
from dataclasses import dataclass
from pathlib import PurePath
from typing import Final

from . import _native
from ._arguments import utf8

DEFAULT_TIMEOUT: Final = 30.0
DEFAULT_SOCKET: Final = b""


@dataclass(frozen=True)
class Token:
    """Stands for one event, buffer or channel, whatever becomes of its name. `text` is short, opaque ASCII."""

    text: str


@functools.cache
def _name_the_program() -> None:
    """After its script or module, since every Python program is "python3" to the system."""
    script = PurePath(*sys.argv[:1])
    name = script.parent.name if script.name == "__main__.py" else script.name
    if name and not name.startswith("-"):
        _native.set_program_name(os.fsencode(name))


def connect(socket: bytes = DEFAULT_SOCKET, timeout: float = DEFAULT_TIMEOUT) -> _native.Client:
    """Starts a daemon if need be. Even a call that does not wait gives the daemon a second."""
    _name_the_program()
    return _native.connect(socket, min(max(timeout, 1.0), DEFAULT_TIMEOUT))


def key_of(name: str | Token) -> tuple[bytes, bool]:
    """The text of a name or a token, and whether it is a token."""
    return (utf8("a token's text", name.text), True) if isinstance(name, Token) else (utf8("a name", name), False)


def remove(name: str) -> None:
    """Frees a name, and ends `keep`. Processes that hold the object carry on with it."""
    text = utf8("a name", name)
    connect().remove(text)
