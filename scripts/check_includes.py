"""Checks that the C++ includes point one way. CONTRIBUTING.md says what each folder is for."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The other top-level folders that each may include.
MAY_USE = {
    "include": [],
    "support": [],
    "driver": ["support"],
    "proto": ["support"],
    "client": ["support", "driver", "proto"],
    "daemon": ["support", "driver", "proto"],
    "tools": ["support", "driver", "proto"],
    "python": ["support", "driver"],
    "bench": ["support", "driver"],
}

# A layer includes only those before it. The empty name stands for the files at the top of the folder.
LAYERS = {
    "client": [
        "base", "wait", "process", "trace", "gpu", "local", "connection",
        "event/core", "event/monitor", "event", "buffer", "channel", "queue", "loop", "", "c",
    ],
    "daemon": ["base", "socket", "registry", "gpu", "requests", "standby", "server", ""],
}  # fmt: skip


def split(path: str) -> tuple[str, str]:
    top, *folders, _ = path.split("/")
    return top, "/".join(folders)


def is_allowed(file: str, included: str) -> bool:
    if "/" not in included:
        return False  # every include is written from the project's root
    (top, layer), (included_top, included_layer) = split(file), split(included)
    if included_top != top:
        return included_top in MAY_USE[top]
    order = LAYERS.get(top)
    return order is None or (layer in order and included_layer in order[: order.index(layer) + 1])


def violations(root: Path) -> Iterator[str]:
    for top in MAY_USE:
        for path in sorted((root / top).rglob("*.[ch]pp")):
            file = path.relative_to(root).as_posix()
            for included in re.findall(r'(?m)^#include "(.*)"', path.read_text()):
                if not is_allowed(file, included):
                    yield f"{file} may not include {included}; scripts/check_includes.py has the order of the folders"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path.cwd())) or 0)
