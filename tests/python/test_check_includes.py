import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_includes.py"


@pytest.mark.parametrize(
    ("file", "included", "allowed"),
    [
        ("client/event/a.cpp", "client/event/core/b.hpp", True),
        ("client/a.cpp", "proto/b.hpp", True),
        ("client/event/core/a.cpp", "client/event/b.hpp", False),
        ("daemon/socket/a.hpp", "daemon/server/b.hpp", False),
        ("client/unlisted/a.cpp", "client/base/b.hpp", False),
        ("client/a.cpp", "daemon/base/b.hpp", False),
        ("client/base/a.cpp", "../loop/b.hpp", False),
    ],
)
def test_only_includes_of_lower_layers_pass(tmp_path, file, included, allowed):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f'#include "{included}"\n')
    result = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode == 0) == allowed
    assert (f"{file} may not include {included}" in result.stderr) != allowed
