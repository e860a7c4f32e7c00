import pytest

import redis_server


@pytest.fixture(scope="session")
def _shared_server():
    pytest.importorskip("redis")
    if redis_server.PROGRAM is None:
        pytest.skip("neither redis-server nor valkey-server is installed")
    with redis_server.running() as server:
        yield server


@pytest.fixture
def client(_shared_server):
    import redis

    with redis.Redis.from_url(_shared_server.url) as client:
        yield client


@pytest.fixture
def server(_shared_server, client):
    """An empty Redis."""
    client.flushall()
    return _shared_server


def _url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("server").url
    return tmp_path / "store" if request.param == "directory" else None


@pytest.fixture(params=["memory", "directory", "redis"])
def url(request, tmp_path):
    return _url(request, tmp_path)


@pytest.fixture(params=["directory", "redis"])
def shared_url(request, tmp_path):
    return _url(request, tmp_path)
