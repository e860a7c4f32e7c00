"""A real Redis or Valkey server on loopback, for as long as a `with` block lasts."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")
PASSWORD = "open-sesame"


@dataclass
class Server:
    port: int
    process: subprocess.Popen

    @property
    def url(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"


@contextlib.contextmanager
def running():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD, "--save", ""]
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen([PROGRAM, *options], cwd=folder, stdout=subprocess.DEVNULL)
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{PROGRAM} exited with status {process.returncode}")
                time.sleep(0.01)
            yield Server(port, process)
        finally:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
