import pytest

import redis_server


@pytest.fixture(scope="session")
def needs_redis():
    pytest.importorskip("redis")
    if redis_server.PROGRAM is None:
        pytest.skip("neither redis-server nor valkey-server is installed")


@pytest.fixture(scope="session")
def _shared_server(needs_redis):
    with redis_server.running() as server:
        yield server


@pytest.fixture(scope="session")
def _shared_cluster(needs_redis):
    with redis_server.cluster() as nodes:
        yield nodes


@pytest.fixture
def client(_shared_server):
    import redis

    with redis.Redis.from_url(_shared_server.url) as client:
        yield client


def _emptied(nodes):
    for node in nodes:
        node.call("CONFIG", "SET", "maxmemory", 0, "maxmemory-policy", "noeviction")
        node.call("FLUSHALL")
    return nodes


@pytest.fixture
def server(_shared_server):
    return _emptied([_shared_server])[0]


@pytest.fixture
def cluster(_shared_cluster):
    return _emptied(_shared_cluster)


@pytest.fixture(params=["server", "cluster"])
def nodes(request):
    found = request.getfixturevalue(request.param)
    return found if request.param == "cluster" else [found]


def _url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("server").url
    if request.param == "cluster":
        return request.getfixturevalue("cluster")[0].url
    return tmp_path / "store" if request.param == "directory" else None


@pytest.fixture(params=["memory", "directory", "redis", "cluster"])
def url(request, tmp_path):
    return _url(request, tmp_path)


@pytest.fixture(params=["directory", "redis", "cluster"])
def shared_url(request, tmp_path):
    return _url(request, tmp_path)
