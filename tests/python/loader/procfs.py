"""What /proc says of a process."""

import os
import re
from pathlib import Path


def buffers(pid="self"):
    """The channels' memory that a process maps: each one's inode and size."""
    found = re.findall(r"(\w+)-(\w+) \S+ \S+ \S+ (\d+) .*cuev-buffer", Path(f"/proc/{pid}/maps").read_text())
    return {inode: int(end, 16) - int(start, 16) for start, end, inode in found}


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
