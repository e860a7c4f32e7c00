"""Files of version 2 open in every release. See tests/data/snapshots/README.md."""

import tightkv
from reference import error
from released_files import VERSION_2, evicting_cache, held_under_a_budget, read_rows, sequel
from tightkv._cli import main

FOLDER = VERSION_2 / "evicted"


def test_a_sequence_with_summaries_goes_on_as_it_did(isa):
    cache = evicting_cache(tightkv.Policy("far_echo", summaries=8))
    held, *numbers, kept = sequel(cache.load(FOLDER / "far_echo.safetensors"))
    held_then, *numbers_then, kept_then = read_rows(FOLDER / "far_echo.txt")
    assert held.tolist() == held_then.tolist()
    for found, expected in zip(numbers, numbers_then, strict=True):
        assert error(found, expected) < 0.02
    assert len(set(kept) ^ set(kept_then)) <= 4  # Near ties may fall either way.


def test_a_sequence_saved_under_the_old_default_says_so_and_keeps_it(tmp_path, capsys):
    cache = evicting_cache(None, budget=40)
    cache.load(FOLDER / "unnamed.safetensors").save(tmp_path / "again")
    for path in FOLDER / "unnamed.safetensors", tmp_path / "again":
        assert main(["inspect", str(path)]) == 0
        assert "none named, so keydiff" in capsys.readouterr().out
        [expected] = read_rows(FOLDER / "unnamed.txt")
        assert len(set(held_under_a_budget(cache.load(path))) ^ set(expected)) <= 4
