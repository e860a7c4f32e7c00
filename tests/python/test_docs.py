"""Runs the manual's examples. A page's blocks run in order, and share their variables."""

import itertools
import re
import shlex
import subprocess
import sys

import pytest

from examples_in_docs import PAGES, ROOT, blocks, for_executorch, pages_with
from tightkv import _cli

LIBRARY = ROOT / "build/native/libtightkv.a"
RUNTIME = ["-lc++"] if sys.platform == "darwin" else ["-fopenmp", "-lstdc++"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page):
    variables = {}
    for block in blocks(page, "python"):
        if not for_executorch(block):  # Those run with ExecuTorch's tests.
            exec(compile(block, page, "exec"), variables)


@pytest.mark.skipif(not LIBRARY.exists(), reason="needs the library that `make build` makes")
@pytest.mark.parametrize(
    ("page", "language"), [(page, kind) for kind in ("c", "cpp") for page in pages_with(kind)]
)
def test_c_and_cpp_examples_run(page, language, tmp_path):
    """A block is the body of `main`, after its #include lines."""
    compiler = {"c": ["cc", "-std=c99"], "cpp": ["c++", "-std=c++20"]}[language]
    for block in blocks(page, language):
        includes, body = re.fullmatch(r"((?:#include .*\n)*)((?s:.*))", block).groups()
        source = tmp_path / f"example.{language}"
        source.write_text(f"{includes}int main(void) {{\n{body}}}\n")
        linked = [LIBRARY, *RUNTIME, "-lsqlite3", "-lm"]
        subprocess.run([*compiler, "-I", ROOT / "include", source, *linked], check=True)
        subprocess.run(["./a.out"], check=True)


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_exist_and_take_their_options(page):
    """Most take minutes, so they are only parsed here. Each has tests of its own."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case ["tightkv", *arguments]:
                assert _cli._parse(arguments).command == arguments[0]
            case ["make", target, *_]:
                assert target in targets


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    path = ROOT / page
    text = path.read_text(encoding="utf-8")
    for file, section in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = path.parent / file if file else path
        assert target.exists(), file
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            names = [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
            assert section in names, file


@pytest.mark.parametrize("header", ["c_api.h", "c_ops.h"])
def test_every_c_function_has_a_comment(header):
    lines = (ROOT / "include/tightkv" / header).read_text().splitlines()
    pairs = [pair for pair in itertools.pairwise(lines) if pair[1].startswith("TIGHTKV_API")]
    assert pairs
    assert [line for above, line in pairs if not above.startswith("///")] == []
