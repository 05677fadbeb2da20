"""Checks what pip installed, in an environment that holds nothing else."""

import importlib.metadata
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import cuev

package = Path(cuev.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists()
assert (package / "_native.pyi").exists()
assert (package / "torch/_shared/server/serve.py").exists()
without_torch = subprocess.run([sys.executable, "-c", "import cuev.torch"], capture_output=True, text=True)
assert 'pip install "torch>=2.4"' in without_torch.stderr
assert cuev.__version__ == importlib.metadata.version("cuev")
assert cuev.__version__ in subprocess.check_output(["cuevd", "--version"], text=True)

with tempfile.TemporaryDirectory() as folder:
    os.environ.update(CUEV_SOCKET=f"{folder}/socket", CUEV_AUTOSTART="1")
    event = cuev.create_counter()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["CUEV_SOCKET"])
        daemon, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    program = Path(f"/proc/{daemon}/exe")
    try:
        assert program.resolve() == (package / "cuevd").resolve()
        assert event.record() == 1
        assert event.name in subprocess.check_output(["cuevctl", "list"], text=True)
        queue = cuev.Queue(name="items")
        puts = "import cuev; cuev.Queue(name='items').put(bytes(range(256)) * 4096)"
        subprocess.run([sys.executable, "-c", puts], check=True)
        assert queue.get(timeout=60) == bytes(range(256)) * 4096
        with cuev.private_daemon():
            assert event.name not in subprocess.check_output(["cuevctl", "list"], text=True)
        Path(folder, "data").mkdir()
        Path(folder, "data/file").write_bytes(b"hello")
        output = subprocess.check_output(["cuev-ipc-demo", f"{folder}/data", "--device", "host"], text=True)
        assert output == f"{zlib.crc32(b'hello'):08x}  5  file\n"
    finally:
        os.kill(daemon, signal.SIGTERM)
        while program.exists():
            time.sleep(0.01)
