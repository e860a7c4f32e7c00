"""The type stubs, against the signatures that the extension reports for itself."""

import ast
import re
from pathlib import Path

import pytest

from tightkv import _core

STUBS = [
    statement
    for path in Path(_core.__file__).parent.glob("_core*.pyi")
    for statement in ast.parse(path.read_text()).body
]
CLASSES = [node for node in STUBS if isinstance(node, ast.ClassDef)]
SCOPES = [(_core, STUBS)] + [(getattr(_core, node.name), node.body) for node in CLASSES]
FUNCTIONS = {
    f"{owner.__name__}.{node.name}": (getattr(owner, node.name, None), node)
    for owner, body in SCOPES
    for node in body
    if isinstance(node, ast.FunctionDef)
}
PLAIN = {"bool", "bytes", "float", "int", "str", "None"}


def public(names):
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize(("owner", "body"), SCOPES, ids=[owner.__name__ for owner, _ in SCOPES])
def test_the_names_agree(owner, body):
    declared = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    if owner is _core:
        declared |= {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    assert public(declared) == public(vars(owner))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signatures_agree(name):
    function, stub = FUNCTIONS[name]
    [(text, *_)] = function.__nb_signature__
    text = re.sub(r"\\=?\d+", "...", re.sub(r"ndarray\[[^]]*\]", "ndarray", text))
    real = ast.parse(f"{text}: ...").body[0]
    ours, theirs = (node.args.posonlyargs + node.args.args for node in (stub, real))
    assert (len(ours), len(stub.args.defaults)) == (len(theirs), len(real.args.defaults))
    keywords = [[arg.arg for arg in node.args.args if arg.arg != "self"] for node in (stub, real)]
    assert keywords[0] == keywords[1]
    types = [(a.annotation, b.annotation) for a, b in zip(ours, theirs, strict=True)]
    for declared, actual in [*types, (stub.returns, real.returns)]:
        if actual is not None and ast.unparse(actual) in PLAIN:
            assert ast.unparse(declared) == ast.unparse(actual)
