"""What /proc says of a process."""

import os
import re
from pathlib import Path

from helpers import state_of


def buffers(pid="self"):
    """The channels' memory that a process maps: each one's inode and size."""
    found = re.findall(r"(\w+)-(\w+) \S+ \S+ \S+ (\d+) .*cuev-buffer", Path(f"/proc/{pid}/maps").read_text())
    return {inode: int(end, 16) - int(start, 16) for start, end, inode in found}


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def is_running(pid):
    try:
        return state_of(pid) != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
