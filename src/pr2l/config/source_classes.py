"""Reads the parameters of a class from its source file, because importing it would import torch.

Whatever the source does not state plainly is unknown, and gives None. The result may include a parameter
that the class does not accept, but never lacks one that it accepts.
"""

import ast
import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# Any other package may define its classes in ways that this module does not recognize.
_READABLE_PREFIXES = ("pr2l.", "lightning.pytorch.trainer.trainer.")


class SourceParameter(NamedTuple):
    """The type annotation of a parameter, and the name of the module that declares it."""

    module_name: str
    annotation: ast.expr | None

    def find_classes(self) -> list["SourceClass"]:
        """Return the readable classes that occur anywhere in the annotation."""
        nodes = ast.walk(self.annotation) if self.annotation else ()
        classes = (
            find_class(f"{self.module_name}.{node.id}") for node in nodes if isinstance(node, ast.Name)
        )
        return [source_class for source_class in classes if source_class]

    def find_dataclass(self) -> "SourceClass | None":
        """Return `T` if the annotation is `T` or `T | None`, and `T` is a dataclass."""
        match self.annotation:
            case ast.Name(name) | ast.BinOp(ast.Name(name), ast.BitOr(), ast.Constant(None)):
                source_class = find_class(f"{self.module_name}.{name}")
                return source_class if source_class and source_class.is_dataclass else None
        return None


@dataclass(frozen=True)
class SourceClass:
    """The definition of a class, and the name of the module that contains it."""

    module_name: str
    definition: ast.ClassDef

    @property
    def is_dataclass(self) -> bool:
        return any(ast.unparse(node).startswith("dataclass") for node in self.definition.decorator_list)

    def read_parameters(self) -> dict[str, SourceParameter] | None:
        """Return the constructor's parameters by name, including those that it passes to its bases."""
        annotations: dict[str, ast.expr | None] = {}
        for node in self.definition.body:
            match node:
                case ast.AnnAssign(ast.Name(name), annotation) if self.is_dataclass:
                    annotations[name] = annotation
                case ast.FunctionDef("__init__", signature):
                    arguments = [*signature.args[1:], *signature.kwonlyargs]
                    annotations |= {argument.arg: argument.annotation for argument in arguments}
                    if not signature.kwarg:
                        return self._build_parameters(annotations)
                    if not _is_only_passed_to_super(signature.kwarg.arg, node):
                        return None
        parameters = self._build_parameters(annotations)
        for base in self.definition.bases:
            base_class = find_class(f"{self.module_name}.{base.id}") if isinstance(base, ast.Name) else None
            base_parameters = base_class.read_parameters() if base_class else None
            if base_parameters is None:
                return None
            parameters = base_parameters | parameters
        return parameters

    def _build_parameters(self, annotations: dict[str, ast.expr | None]) -> dict[str, SourceParameter]:
        return {name: SourceParameter(self.module_name, node) for name, node in annotations.items()}


def _is_only_passed_to_super(kwargs_name: str, constructor: ast.FunctionDef) -> bool:
    """Return whether the only use of `kwargs_name` in `constructor` is `super().__init__(**kwargs)`."""
    nodes = list(ast.walk(constructor))
    forwarded_nodes = [
        keyword.value
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "super().__init__"
        for keyword in node.keywords
        if keyword.arg is None
    ]
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == kwargs_name]
    return bool(uses) and uses == forwarded_nodes


def _find_source_file(module_name: str) -> Path | None:
    """Return the file of a module without importing its packages. A lazy package's names are in its stub."""
    package_name, *submodule_names = module_name.split(".")
    spec = importlib.util.find_spec(package_name)
    if not spec or not spec.origin:
        return None
    path = Path(spec.origin).parent.joinpath(*submodule_names)
    candidates = (path / "__init__.pyi", path / "__init__.py", path.with_suffix(".py"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


@functools.cache
def _read_module_names(module_name: str) -> dict[str, ast.ClassDef | str]:
    """Return the definition of each class of a module, and the import path of each name that it imports."""
    path = _find_source_file(module_name)
    if path is None:
        return {}
    package_name = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    names: dict[str, ast.ClassDef | str] = {}
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ClassDef):
            names[node.name] = node
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package_name)
            names |= {alias.asname or alias.name: f"{origin}.{alias.name}" for alias in node.names}
    return names


def find_class(class_path: str) -> SourceClass | None:
    """Return the class with the import path `class_path`, if its source is readable."""
    is_import_path = len(class_path) < 200 and all(part.isidentifier() for part in class_path.split("."))
    if not is_import_path or not class_path.startswith(_READABLE_PREFIXES):
        return None
    module_name, _, name = class_path.rpartition(".")
    target = _read_module_names(module_name).get(name)
    if isinstance(target, ast.ClassDef):
        return SourceClass(module_name, target)
    # `from package import submodule`, in that package, refers to itself.
    return find_class(target) if target and target != class_path else None
