"""`cuev.Queue`. Start with `queue.py`; `items.py` turns an object into parts and back."""

from .queue import Queue

__all__ = ["Queue"]
