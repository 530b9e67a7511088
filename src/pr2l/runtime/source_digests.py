"""Digests of a user's Python modules, and of the local modules that they import.

A digest covers a module's syntax tree, so comments, docstrings, formatting and the file's location do not
affect it. No module is imported to compute it. This file also runs in workers, on Python 3.9.
"""

from __future__ import annotations

import ast
import dis
import hashlib
import importlib.util
import inspect
import pkgutil
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

# Maps a module's name to its digest.
SourceDigests = dict[str, str]

_EXCLUDED_PACKAGES = ("pr2l", "gymnasium", "sitecustomize", "usercustomize")
_IGNORED_FIELDS = ("ctx", "is_lazy", "kind", "type_comment", "type_ignores")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))

# For each imported module: its `__spec__`, which a reload replaces, and its digest when first seen.
_first_digests: dict[str, tuple[object, str]] = {}


class _ModuleLocation(NamedTuple):
    file: str | None = None
    search_paths: tuple[str, ...] = ()


def hash_text(text: str | bytes) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 digest of `text`."""
    content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return hashlib.sha256(content).hexdigest()[:32]


def _get_namespace(module_name: str) -> dict[str, Any]:
    """Return the globals of an imported module, without triggering a lazy module's `__getattr__`."""
    return getattr(sys.modules.get(module_name), "__dict__", {})


def _locate_module(name: str) -> _ModuleLocation:
    namespace = _get_namespace(name)
    if namespace.get("__file__"):
        return _ModuleLocation(namespace["__file__"], tuple(namespace.get("__path__", ())))
    parent, _, child = name.rpartition(".")
    try:
        if parent:
            # `importlib.util.find_spec` would import the parent package.
            spec = PathFinder.find_spec(child, list(_locate_module(parent).search_paths))
        else:
            spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return _ModuleLocation()
    file = spec.origin if spec.has_location else None
    return _ModuleLocation(file, tuple(spec.submodule_search_locations or ()))


def _is_user_file(path: Path, is_in_root_package: bool) -> bool:
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        # An installed package's binaries differ between platforms.
        return is_in_root_package and path.suffix == ".py"
    return _STANDARD_LIBRARY not in path.parents


class _InertCodeRemover(ast.NodeTransformer):
    """Removes docstrings, and the blocks that do not run when the module is imported."""

    def __init__(self, is_main: bool, keeps_docstrings: bool) -> None:
        self._keeps_docstrings = keeps_docstrings
        self._false_conditions = ["TYPE_CHECKING", "typing.TYPE_CHECKING"]
        if not is_main:
            self._false_conditions.append("__name__ == '__main__'")

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) and not self._keeps_docstrings else node

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        return node.orelse if ast.unparse(node.test) in self._false_conditions else node


def _serialize_node(node: Any) -> str:
    """Return `node` as text. Unlike `ast.dump`, omit empty fields, so that every Python version agrees."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        # Some versions put empty strings between the fields of an f-string.
        return "f" + _serialize_node([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, list):
        return f"[{','.join(map(_serialize_node, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [
        f"{name}={_serialize_node(value)}"
        for name, value in sorted(ast.iter_fields(node))
        if name not in _IGNORED_FIELDS and value not in (None, [])
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _list_imports(tree: ast.AST) -> Iterator[str]:
    """Yield the name of each possible import. `package.*` stands for a name that is computed at run time."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            # `from package import *` gives `package.__all__`, whose parent is the package itself.
            yield from (prefix + alias.name.replace("*", "__all__") for alias in node.names)
        elif isinstance(node, ast.Call) and node.args:
            function_name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if function_name in ("import_module", "__import__"):
                yield from _list_dynamic_imports(node.args[0])


def _list_dynamic_imports(argument: ast.expr) -> Iterator[str]:
    if isinstance(argument, ast.Constant):
        yield str(argument.value)
    elif isinstance(argument, (ast.JoinedStr, ast.BinOp)):
        prefix = next(ast.iter_child_nodes(argument), None)
        if isinstance(prefix, ast.Constant) and "." in str(prefix.value):
            yield str(prefix.value).rpartition(".")[0] + ".*"


@lru_cache(maxsize=1024)
def _analyze_source(source: bytes, is_main: bool) -> tuple[str, tuple[str, ...]]:
    """Return the digest and the imports of a module. A file that cannot be parsed is hashed as it is."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
        tree = _InertCodeRemover(is_main, keeps_docstrings=b"__doc__" in source).visit(tree)
        return hash_text(_serialize_node(tree)), tuple(_list_imports(tree))
    except (SyntaxError, ValueError, RecursionError):
        return hash_text(source), ()


def _resolve_imports(imports: Iterable[str], package: str) -> Iterator[str]:
    for relative_name in imports:
        # A relative import beyond the top-level package raises ImportError.
        with suppress(ImportError):
            name = importlib.util.resolve_name(relative_name, package)
            yield name
            parent, _, child = name.rpartition(".")
            if child == "*":
                submodules = pkgutil.iter_modules(_locate_module(parent).search_paths)
                yield from (f"{parent}.{submodule.name}" for submodule in submodules)


def _mark_edit_since_import(name: str, digest: str) -> str:
    """Return a distinct digest for a module that was edited after its import, as either version may run."""
    spec = _get_namespace(name).get("__spec__")
    if spec is None:
        return digest
    if name not in _first_digests or _first_digests[name][0] is not spec:
        _first_digests[name] = spec, digest
    first_digest = _first_digests[name][1]
    return digest if digest == first_digest else hash_text(first_digest + digest)


def is_external_module(name: str) -> bool:
    """Return whether the module `name` can be a user's, as opposed to pr2l's or Gymnasium's."""
    return bool(name) and name.partition(".")[0] not in _EXCLUDED_PACKAGES


def compute_module_digests(root_module: str, extra_modules: Iterable[str] = ()) -> SourceDigests:
    """Return the digests of the given modules and of all that they import, at any depth and in any scope.

    The standard library and the packages in site-packages are omitted, except the package of `root_module`.
    """
    digests = {}
    visited = set()
    pending = [root_module, *extra_modules]
    while pending:
        name = pending.pop()
        if name in visited or not is_external_module(name):
            continue
        visited.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)
        file, search_paths = _locate_module(name)
        is_in_root_package = name.partition(".")[0] == root_module.partition(".")[0]
        if file and _is_user_file(Path(file), is_in_root_package):
            with suppress(OSError):
                digest, imports = _analyze_source(Path(file).read_bytes(), name == "__main__")
                digests[name] = _mark_edit_since_import(name, digest)
                pending.extend(_resolve_imports(imports, name if search_paths else parent))
    return dict(sorted(digests.items()))


def _describe_interactive_value(value: Any, visited: set[int], module_names: set[str]) -> Any:
    """Describe code that has no file, with the globals that it reads. Add its imports to `module_names`."""
    if isinstance(value, (str, bytes, int, float)):
        return value
    if isinstance(value, (tuple, list)):
        return [_describe_interactive_value(item, visited, module_names) for item in value]
    if isinstance(value, CodeType):
        module_names.update(op.argval for op in dis.get_instructions(value) if op.opname == "IMPORT_NAME")
        global_values = [_get_namespace("__main__").get(name) for name in value.co_names]
        parts = [value.co_code, value.co_names, value.co_consts, global_values]
        return _describe_interactive_value(parts, visited, module_names)
    value = getattr(value, "fget", None) or inspect.unwrap(getattr(value, "__func__", value))
    module_name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    if id(value) in visited or not isinstance(module_name, str):
        return None
    visited.add(id(value))
    if module_name != "__main__":
        module_names.add(module_name)
    elif inspect.isfunction(value):
        return _describe_interactive_value([value.__code__, value.__defaults__], visited, module_names)
    elif inspect.isclass(value):
        members = [member for name, member in vars(value).items() if name != "__firstlineno__"]
        return _describe_interactive_value([*value.__bases__, *members], visited, module_names)
    return None


def compute_class_digests(cls: type) -> SourceDigests:
    """Return the digests of the user's code that defines `cls`. The result is empty for a class of pr2l."""
    if not is_external_module(cls.__module__):
        return {}
    if cls.__module__ == "__main__" and not Path(_get_namespace("__main__").get("__file__", "")).is_file():
        # The class was defined in a notebook or an interactive interpreter.
        module_names: set[str] = set()
        description = _describe_interactive_value(cls, set(), module_names)
        return compute_module_digests("", module_names) | {"__main__": hash_text(ascii(description))}
    return compute_module_digests(cls.__module__, [base.__module__ for base in cls.__mro__])
