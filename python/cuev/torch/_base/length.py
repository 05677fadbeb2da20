"""The length of a loader, a sampler or a dataset, any of which may have none."""

from typing import Any


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
