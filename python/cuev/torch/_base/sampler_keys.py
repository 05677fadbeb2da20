"""Draws keys from a sampler, and knows when an interrupt has cost one."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any, Final

from cuev._errors import Closed

from .interrupts import is_interruption

NO_KEY: Final = object()


class SamplerKeys:
    def __init__(self, sampler: Iterator[Any]) -> None:
        self._arguments = ((sampler, NO_KEY),)
        self.is_lost = False  # set while it draws, and so after an interrupt

    def draw(self, drawn: list[Any]) -> Any:
        """The next key or `NO_KEY`. It is kept in `drawn`, so with the same list a second call gives the same."""
        if not drawn:
            if self.is_lost:
                return NO_KEY
            call = starmap(next, self._arguments)
            try:
                self.is_lost = True
                drawn.extend(call)
            except Exception as error:
                if not drawn and not is_interruption(error):  # the sampler's own, after which PyTorch asks it again
                    drawn.append(NO_KEY)
                    self.is_lost = False
                raise
        self.is_lost = False
        return drawn[0]

    def check_none_is_lost(self) -> None:
        """A generator that an exception has passed through only looks finished."""
        if self.is_lost:
            raise Closed("the DataLoader's sampler was interrupted, and cannot finish this epoch; call iter() again")
