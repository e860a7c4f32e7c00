"""Lists what programs may depend on, one line for each name. Run it to record additions."""

import argparse
import dataclasses
import importlib
import inspect
import operator
import re
import subprocess
import tempfile
from pathlib import Path

from cpp_surface import declarations
from signatures import extends

ROOT = Path(__file__).parents[2]
RECORDS = ROOT / "tests/data/surface"
_C_HEADERS = ("c_api.h", "c_ops.h")
# Only the library makes these.
_RETURNED = {"tightkv.Sequence", "tightkv.Stats", "tightkv.PrefixStats"}


def _signature(function):
    """Names, kinds and defaults. Annotations may be refined without breaking anyone."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def _describe(name, value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__bases__ if base is not object]
        yield f"class {name}({', '.join(base for base in bases if not base.startswith('_'))})"
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        ours = [base for base in value.__mro__[::-1] if base.__module__.startswith("tightkv")]
        for member in {member for base in ours for member in vars(base)}:
            if not member.startswith("_") or (member == "__init__" and name not in _RETURNED):
                yield from _describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield name + _signature(value)
    else:
        yield name


def python(*modules):
    lines = set()
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            lines.update(_describe(f"{module.__name__}.{name}", getattr(module, name)))
    return sorted(lines)


def commands():
    from tightkv._cli import COMMANDS

    lines = []
    for name, command in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        for action in parser._actions:
            spelling = " ".join(action.option_strings) or action.metavar or action.dest
            lines.append(f"tightkv {name} {spelling} nargs={action.nargs}")
    return lines


def c():
    """Each function's prototype, each constant's value, and each field's type and offset."""
    text = "".join((ROOT / "include/tightkv" / header).read_text() for header in _C_HEADERS)
    text = " ".join(re.sub(r"//.*", "", text).split())
    lines = re.findall(r"TIGHTKV_API ([^;]*\));", text)
    lines += re.findall(r"typedef [^{;]*;", text)
    prints = [f'SHOW("{name} =", {name});' for name in re.findall(r"(TKV_\w+) =", text)]
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text):
        for field in map(str.strip, body.split(";")[:-1]):
            name = re.search(r"\(\*(\w+)\)|(\w+)(\[\w+\])?$", field)
            prints.append(
                f'SHOW("{struct}: {field} at", offsetof({struct}, {name[1] or name[2]}));'
            )
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "layout.c"), Path(folder, "layout")
        source.write_text(
            "#include <stdio.h>\n#include <tightkv/c_ops.h>\n"
            '#define SHOW(label, value) printf("%s %d\\n", label, (int)(value))\n'
            f"int main(void) {{ {' '.join(prints)} }}\n"
        )
        subprocess.run(["cc", "-I", ROOT / "include", source, "-o", program], check=True)
        lines += subprocess.check_output([program], text=True).splitlines()
    return [line.replace("( ", "(") for line in lines]


def cpp():
    headers = [*ROOT.glob("include/tightkv/*.h"), *ROOT.glob("integrations/*/include/tightkv/*.h")]
    texts = (header.read_text() for header in sorted(headers) if header.name not in _C_HEADERS)
    return [line for text in texts for line in declarations(text)]


SURFACES = {
    "c": c,
    "cpp": cpp,
    "commands": commands,
    "python": lambda: python("tightkv", "tightkv.ops"),
    "llama_cpp": lambda: python("tightkv.llama_cpp"),
    "transformers": lambda: python("tightkv.transformers"),
    "executorch": lambda: python("tightkv.executorch"),
}


def recorded(surface):
    return (RECORDS / f"{surface}.txt").read_text().splitlines()


def check(surface):
    """A Python function may gain optional parameters. Any other addition must be recorded."""
    old, new = recorded(surface), SURFACES[surface]()
    same = operator.eq if surface in ("c", "cpp") else extends
    lost = [line for line in old if not any(same(other, line) for other in new)]
    assert not lost, f"programs may depend on: {lost}"
    added = [line for line in new if not any(same(line, other) for other in old)]
    assert not added, f"if meant to be public, record with public_surface.py {surface}: {added}"


def record(surface):
    """Only ever appends, so a signature that has grown is there in each of its forms."""
    lines = dict.fromkeys(recorded(surface) + SURFACES[surface]())
    (RECORDS / f"{surface}.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("surfaces", nargs="+", choices=SURFACES)
    for surface in parser.parse_args().surfaces:
        record(surface)
