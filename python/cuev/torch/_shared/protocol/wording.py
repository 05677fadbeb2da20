"""How messages speak of a shared loader."""

from __future__ import annotations

import re


def loader_label(name: str) -> str:
    return f'loader "{name}"'


def reword_for_loader(text: str, name: str) -> str:
    """A channel's error, for a user who knows only the loader."""
    text = re.sub(r"; a new producer needs a new channel$", "", text)
    text = re.sub(r'^message \d+ of channel ".*?" will not come: (its|the) producer', "the server", text)
    return re.sub(r'channel ".*?"', lambda _: loader_label(name), text)
