"""`tightkv store`, on the library's entries. Those of llama.cpp have tests beside the plugin's."""

import struct

import pytest

import tightkv
from reference import make_cache, qkv
from tightkv._cli import main

IDS = list(range(1000, 1300))


def store_at(location, identity="my-model", **options):
    return tightkv.PrefixStore(make_cache(format="int4", identity=identity, **options), location)


def fill(store, ids=IDS, **options):
    seq = store._cache.sequence()
    seq.attend(0, *qkv(len(ids)))
    return store.put(ids, seq, **options)


@pytest.fixture
def command(capsys):
    def run(*words):
        status = main(["store", *map(str, words)])
        output, errors = capsys.readouterr()
        return status, output + errors

    return run


@pytest.fixture(params=["folder", "redis", "cluster"])
def location(request, tmp_path):
    if request.param == "folder":
        return tmp_path / "a store"
    return (
        request.getfixturevalue("server").url
        if request.param == "redis"
        else request.getfixturevalue("cluster")[0].url
    )


def test_list_shows_each_model_as_plain_text(command, location):
    fill(store_at(location))
    fill(store_at(location, "other\x1b[2J"))
    status, output = command("list", location)
    assert (status, len(output.splitlines())) == (0, 3)
    assert "my-model, int4" in output
    assert "other\\x1b[2J, int4" in output


def test_clear_leaves_what_is_pinned(command, location):
    store = store_at(location)
    pinned = fill(store)
    fill(store, IDS[::-1])
    store.pin(IDS)
    status, output = command("clear", location)
    assert status == 0
    assert "pinned" in output
    assert (store.get(IDS).length(), store.get(IDS[::-1]).length()) == (pinned, 0)


def test_clear_removes_only_its_own_files(command, tmp_path):
    fill(store_at(tmp_path))
    others = {"notes.txt", "short.tkv", "0" * 32 + ".bin"}
    for name in others:
        (tmp_path / name).write_text("mine")
    (tmp_path / ("1" * 32 + ".tkv")).symlink_to(tmp_path / "notes.txt")
    assert command("clear", tmp_path)[0] == 0
    assert {path.name for path in tmp_path.iterdir()} == others | {"1" * 32 + ".tkv"}
    assert command("list", tmp_path) == (0, "The store is empty.\n")


def test_a_copy_goes_there_and_back(command, location, tmp_path):
    stored = fill(store_at(tmp_path / "first"))
    (tmp_path / "first" / ("0" * 32 + ".tkv")).write_bytes(b"damaged")
    assert command("copy", tmp_path / "first", location)[0] == 0
    assert command("copy", tmp_path / "first", location) == (0, "Copied 0 entries (0.0 MB).\n")
    assert command("copy", location, tmp_path / "new" / "second")[0] == 0
    assert store_at(tmp_path / "new" / "second").get(IDS).length() == stored
    assert "Damaged" not in command("list", location)[1]


def test_with_no_location_it_is_the_store_of_ask(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert command("list") == command("clear") == (0, "The store is empty.\n")
    fill(store_at(tmp_path / "tightkv"))
    assert "my-model" in command("list")[1]
    assert command("clear")[1].startswith("Removed")


def test_bad_locations_get_one_line(command, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    for words, cause in [
        (["list", tmp_path / "missing"], "is not a folder"),
        (["clear", ""], "is empty"),
        (["list", "a", "b"], "one location"),
        (["copy", tmp_path], "a source and a target"),
        (["copy", tmp_path, shared], "other users can write to"),
        (["list", "http://user:secret@host"], "starts with"),
    ]:
        status, output = command(*words)
        assert (status, output.count("\n")) == (1, 1)
        assert cause in output
        assert "secret" not in output


def test_an_entry_has_only_a_digest_of_its_salt_and_tokens(tmp_path):
    fill(store_at(tmp_path), salt="a tenant's secret")
    files = [path.read_bytes() for path in tmp_path.glob("*.tkv")]
    assert files
    for contents in files:
        assert b"secret" not in contents
        assert not any(struct.pack("2q", *IDS[i : i + 2]) in contents for i in range(0, 290, 2))
