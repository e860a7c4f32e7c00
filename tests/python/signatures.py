"""Whether every call to one Python signature means the same to another."""

import ast
import re


def extends(line, recorded):
    """Both are lines such as "tightkv.f(x, *, y=1)". Any other line extends only itself."""
    if line == recorded:
        return True
    new, old = (re.fullmatch(r"([\w.]+)(\(.*\))", each) for each in (line, recorded))
    if not (new and old and new[1] == old[1]):
        return False
    new, old = (ast.parse(f"def f{match[2]}: pass").body[0].args for match in (new, old))
    if (old.vararg and not new.vararg) or (old.kwarg and not new.kwarg):
        return False
    places, new_places = _positional(old), _positional(new)
    if new_places[: len(places)] != places or (old.vararg and new_places != places):
        return False
    defaults, new_defaults = _defaults(old), _defaults(new)
    return (
        len(new.posonlyargs) <= len(old.posonlyargs)
        and all(new_defaults[name] is not None for name in new_defaults.keys() - defaults.keys())
        and all(
            name in new_defaults and default in (None, new_defaults[name])
            for name, default in defaults.items()
        )
    )


def _positional(arguments):
    return [argument.arg for argument in arguments.posonlyargs + arguments.args]


def _defaults(arguments):
    """Each parameter's default as text, or None if it has none."""
    positional = _positional(arguments)
    required = [None] * (len(positional) - len(arguments.defaults))
    names = positional + [argument.arg for argument in arguments.kwonlyargs]
    defaults = required + arguments.defaults + arguments.kw_defaults
    return {name: node and ast.unparse(node) for name, node in zip(names, defaults, strict=True)}
