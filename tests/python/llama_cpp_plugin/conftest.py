import functools

import pytest

import tiny_gguf
from llama_cpp_plugin.stored import Reader, worker_with
from llama_cpp_plugin.twins import EXACT, Twins
from llama_process import Context, Worker


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the path of a tiny model."""
    folder = tmp_path_factory.mktemp("gguf")
    return functools.cache(lambda name: tiny_gguf.write(name, folder / f"{name}.gguf"))


@pytest.fixture(scope="session")
def worker():
    """Gives one of two shared processes, and replaces one that an earlier test has lost."""
    running = {}

    def get(plugin):
        if plugin in running and not running[plugin].alive():
            running.pop(plugin).stop()
        if plugin not in running:
            running[plugin] = Worker(plugin=plugin)
        return running[plugin]

    yield get
    for each in running.values():
        each.stop()


@pytest.fixture
def context(worker, model):
    """Opens contexts, which last as long as the test."""
    opened = []

    def open_context(name="llama", *, plugin, **options):
        opened.append(Context(worker(plugin), model(name), **options))
        return opened[-1]

    yield open_context
    for each in opened:
        if each.worker.alive():
            each.close()


@pytest.fixture
def twins(context):
    def open_twins(name="llama", *, tolerance=EXACT, may_leave=False, **options):
        options = {"FORMAT": "exact"} | options
        stock, ours = (context(name, plugin=plugin, **options) for plugin in (False, True))
        return Twins(stock, ours, tolerance=tolerance, may_leave=may_leave)

    return open_twins


@pytest.fixture(scope="session")
def storing_worker(tmp_path_factory):
    with worker_with(tmp_path_factory.mktemp("unused")) as shared:
        yield shared


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def reader(worker, storing_worker, model, store):
    """Opens a new context on the test's store, in a shared process unless it is given one."""
    opened = []

    def open_reader(name="llama", *, process=storing_worker, **options):
        path = model(name) if isinstance(name, str) else name
        options = {"FORMAT": "exact", "STORE": store} | options
        opened.append(Reader(worker(False), process, path, **options))
        return opened[-1]

    yield open_reader
    for each in opened:
        for one in each.stock, each.ours:
            if one.worker.alive():
                one.close()


@pytest.fixture(params=[True, False], ids=["unified", "streams"])
def unified(request):
    """Sequences share one run of cells, or have a stream each."""
    return request.param


@pytest.fixture
def slots(twins, unified):
    """Twins with room for four sequences."""
    return twins(n_seq_max=4, kv_unified=unified)
