import itertools

import pytest

import public_surface
from cpp_surface import declarations
from signatures import extends


@pytest.mark.parametrize("surface", ["c", "commands", "cpp", "llama_cpp", "python", "transformers"])
def test_the_public_surface_is_the_recorded_one(surface):
    public_surface.check(surface)


@pytest.mark.parametrize("header", ["c_api.h", "c_ops.h"])
def test_every_c_function_has_a_comment(header):
    lines = (public_surface.ROOT / "include/tightkv" / header).read_text().splitlines()
    pairs = [pair for pair in itertools.pairwise(lines) if pair[1].startswith("TIGHTKV_API")]
    assert pairs
    assert [line for above, line in pairs if not above.startswith("///")] == []


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        ("f(a, *, b=1)", "f(a, *, c=2, b=1)", True),
        ("f(a, *, b=1)", "f(a, c=2, *, b=1)", True),
        ("f(a, *, b=1)", "f(a, b=1)", True),
        ("f(a, **more)", "f(a=0, *, b=1, **more)", True),
        ("f(a)", "g(a)", False),
        ("f(a)", "f(b)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a, b=1)", "f(a)", False),
        ("f(a, b=1)", "f(a, b)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("f(a, *, b=1)", "f(a)", False),
        ("f(a, *more)", "f(a, b=1, *more)", False),
        ("f(a, **more)", "f(a)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(old, new, passes):
    assert extends(new, old) == passes


@pytest.mark.parametrize(
    ("header", "old", "new"),
    [
        ("options.h", "kInt8, kInt4", "kInt4, kInt8"),
        ("options.h", "kExact, kInt8", "kExact, kInt16, kInt8"),
        ("options.h", "Format : std::uint8_t", "Format : int"),
        ("options.h", "  int kv_heads = 0;", "  int first = 0;\n  int kv_heads = 0;"),
        ("options.h", "recent = 128", "recent = 64"),
        ("options.h", "Share parse_share(", "Share share_named("),
        ("cache.h", "length(int layer = 0) const", "length(int layer) const"),
        ("cache.h", "length(int layer = 0) const", "length(int layer = 0)"),
        ("cache.h", "  void append(", " private:\n  void append("),
        ("errors.h", "CacheFull : public std::runtime_error", "CacheFull : public std::exception"),
        (
            "prefix_store.h",
            "  virtual void erase",
            "  virtual void sync() = 0;\n  virtual void erase",
        ),
        ("tensor.h", "BasicTensor<const void>", "BasicTensor<void>"),
    ],
)
def test_a_change_to_a_released_cpp_declaration_is_caught(header, old, new, monkeypatch):
    text = (public_surface.ROOT / "include/tightkv" / header).read_text()
    lost = set(declarations(text)) - set(declarations(text.replace(old, new)))
    left = [line for line in public_surface.recorded("cpp") if line not in lost]
    monkeypatch.setitem(public_surface.SURFACES, "cpp", lambda: left)
    with pytest.raises(AssertionError, match="programs may depend on"):
        public_surface.check("cpp")


def test_an_addition_must_be_recorded_and_recording_forgives_no_removal(tmp_path, monkeypatch):
    (tmp_path / "python.txt").write_text("f(a)\n")
    lines = ["f(a, b=1)"]
    monkeypatch.setattr(public_surface, "RECORDS", tmp_path)
    monkeypatch.setitem(public_surface.SURFACES, "python", lambda: lines)
    public_surface.check("python")

    lines.append("g()")
    with pytest.raises(AssertionError, match=r"record.*g\(\)"):
        public_surface.check("python")
    public_surface.record("python")
    public_surface.check("python")

    lines[0] = "f(a)"
    public_surface.record("python")
    with pytest.raises(AssertionError, match=r"depend on.*f\(a, b=1\)"):
        public_surface.check("python")
