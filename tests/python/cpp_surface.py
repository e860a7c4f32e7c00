"""The public declarations of C++ headers, one line each. Parameters' names are left out."""

import dataclasses
import re

from cxxheaderparser.simple import parse_string


def declarations(header):
    """A member's line has its place, and an enumerator's its value, so that moving one shows."""
    parsed = parse_string(re.sub(r"(?m)^#.*|TIGHTKV_API", "", header))
    return list(_namespace(parsed.namespace, ""))


def _namespace(scope, prefix):
    yield from _types(scope, prefix)
    yield from (_function(function, prefix) for function in scope.functions)
    yield from (_variable(v, prefix + v.name.format()) for v in scope.variables)
    for name, inner in scope.namespaces.items():
        if name != "detail":
            yield from _namespace(inner, f"{prefix}{name}::")


def _types(scope, prefix):
    for enum in _public(scope.enums):
        yield from _enum(enum, prefix)
    for alias in _public(scope.using_alias):
        yield f"using {prefix}{alias.alias} = {alias.type.format()}"
    for inner in scope.classes:
        if _public([inner.class_decl]):
            yield from _class(inner, prefix)


def _enum(enum, prefix):
    name = prefix + enum.typename.segments[-1].name
    yield f"{enum.typename.classkey} {name} : {enum.base.format() if enum.base else 'int'}"
    value = -1
    for enumerator in enum.values:
        value = int(enumerator.value.format(), 0) if enumerator.value else value + 1
        yield f"{name}::{enumerator.name} = {value}"


def _class(scope, prefix):
    declared = scope.class_decl
    name = prefix + declared.typename.segments[-1].name
    head = f"{_template(declared)}{declared.classkey} {name}{' final' * declared.final}"
    bases = [f"{base.access} {base.typename.format()}" for base in declared.bases]
    yield " : ".join([head, *bases])
    # One more would break every program's subclass, so they share a line.
    if pure := [method.name.format() for method in scope.methods if method.pure_virtual]:
        yield f"{name} requires {', '.join(pure)}"
    yield from _types(scope, f"{name}::")
    yield from (_function(method, f"{name}::") for method in _public(scope.methods))
    members = [field for field in _public(scope.fields) if not field.static]
    for field in _public(scope.fields):
        place = "static" if field.static else f"member {members.index(field)}"
        yield f"{_variable(field, f'{name}::{field.name}')} is {place}"


def _function(function, prefix):
    name = prefix + function.name.format()
    parameters = (dataclasses.replace(p, name=None).format() for p in function.parameters)
    words = [
        *_flags(function, "static", "virtual", "explicit", "constexpr"),
        *([function.return_type.format()] if function.return_type else []),
        f"{name}({', '.join(parameters)})",
        *_flags(function, "const", "noexcept", "deleted"),
    ]
    return _template(function) + " ".join(words)


def _variable(variable, name):
    default = f" = {variable.value.format()}" if variable.value else ""
    return variable.type.format_decl(name) + default


def _template(declaration):
    if declaration.template is None:
        return ""
    return f"template <{', '.join(p.name or '_' for p in declaration.template.params)}> "


def _flags(declaration, *names):
    return [name for name in names if getattr(declaration, name, None)]


def _public(declarations):
    return [each for each in declarations if each.access in (None, "public")]
