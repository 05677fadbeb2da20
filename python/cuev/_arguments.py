"""Checks plain arguments, and turns them into what the extension module takes."""

import math
import numbers
import operator
from typing import Any

from ._errors import InvalidArgument

_LARGEST = 2**64 - 1


def wrong_type(what: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{what} must be {wanted}, not {type(value).__name__}")


def whole_number(what: str, value: Any) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise wrong_type(what, "an integer", value)
        value = operator.index(value)
    if not 0 <= value <= _LARGEST:
        raise InvalidArgument(f"{what} must be from 0 to 2**64 - 1, not {value}")
    number: int = value
    return number


def optional_ticket(ticket: int | None) -> int | None:
    return None if ticket is None else whole_number("a ticket", ticket)


def seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if type(timeout) is float:
        return timeout
    if not isinstance(timeout, int | numbers.Real):
        raise wrong_type("a timeout", "a number of seconds or None", timeout)
    try:
        return float(timeout)
    except OverflowError:
        return 0.0 if timeout < 0 else math.inf


def utf8(what: str, text: object) -> bytes:
    """Lets even a lone surrogate through, so that the library's own rules for names explain it."""
    if not isinstance(text, str):
        raise wrong_type(what, "a str", text)
    return text.encode(errors="surrogatepass")


def optional_name(name: str | None) -> bytes | None:
    return None if name is None else utf8("a name", name)
