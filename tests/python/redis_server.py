"""Real Redis or Valkey servers on loopback, for as long as a `with` block lasts."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")
PASSWORD = "open-sesame"
SLOTS = 16384


class Server:
    def __init__(self, folder, options):
        self.port, self._folder, self._options = free_port(), folder, options

    @property
    def url(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def call(self, *command):
        import redis

        with redis.Redis.from_url(self.url) as client:
            return client.execute_command(*command)

    def start(self):
        """It comes up empty, but remembers its place in a cluster."""
        options = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", *self._options]
        options += ["--requirepass", PASSWORD, "--masterauth", PASSWORD]
        self.process = subprocess.Popen(
            [PROGRAM, *map(str, options)], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_until(lambda: self.process.poll() is not None or _listens(self.port))
        if self.process.poll() is not None:
            raise RuntimeError(f"{PROGRAM} exited with status {self.process.returncode}")

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def running(*options):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, options)
        try:
            server.start()
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def cluster(count=3, replicas=0):
    """`count` primaries, and then replicas of the first `replicas` of them."""
    with contextlib.ExitStack() as stack:
        nodes, buses = [], []
        for _ in range(count + replicas):
            buses.append(free_port())
            options = ["--cluster-enabled", "yes", "--cluster-port", buses[-1]]
            options += ["--cluster-node-timeout", 1000, "--repl-diskless-sync-delay", 0]
            nodes.append(stack.enter_context(running(*options)))
        for i, node in enumerate(nodes[:count]):
            node.call("CLUSTER", "ADDSLOTSRANGE", i * SLOTS // count, (i + 1) * SLOTS // count - 1)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
        for node in nodes:
            for other, bus in zip(nodes, buses, strict=True):
                if other.port < node.port:
                    node.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        wait_for_cluster(nodes)
        for primary, replica in zip(nodes, nodes[count:], strict=False):
            replica.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
            wait_until(lambda r=replica: r.call("INFO").get("master_link_status") == "up")
        yield nodes


def wait_for_cluster(nodes):
    wait_until(lambda: all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in nodes))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the servers never got there"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
