"""Loads the tensors of a `torch.save` file that also holds other objects, without running code from it."""

import pickle
import warnings
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, ClassVar

import torch
from torch import Tensor

# A non-zip file holds a magic number, a protocol version, system information, and then the saved object.
_LEGACY_HEADER_PICKLE_COUNT = 3
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    f"torch.{storage}": dtype for dtype, storage in torch.storage._dtype_to_storage_type_map().items()
}


class _Placeholder:
    """Replaces a class or function that `torch.load` does not allow, such as the training arguments'."""

    def __init__(self, *_: Any) -> None:
        pass

    __setstate__ = __init__


class _DictPlaceholder:
    """Replaces a dict subclass and keeps its items. `torch.load` sets items only on dicts that it knows."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


class _ListPlaceholder:
    """Replaces a list subclass and keeps its items."""

    def __new__(cls, *_: Any) -> Any:
        return []


class _CallRecord(dict[Any, Any]):
    """Records the arguments of a call of the pickle's global `name`, which is never executed."""

    name: ClassVar[str]
    placeholders: ClassVar[dict[str, type]]
    arguments: tuple[Any, ...] = ()
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setitem__(self, key: Any, value: Any) -> None:
        self.placeholders[self.name] = _DictPlaceholder
        super().__setitem__(key, value)

    def append(self, _: Any) -> None:
        self.placeholders[self.name] = _ListPlaceholder

    def __setstate__(self, *_: Any) -> None:
        pass

    __call__ = __setstate__


class _PickleScanner(pickle.Unpickler):
    """Reads a pickle into plain data and `_CallRecord`s, without importing the globals that it names."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.placeholders: dict[str, type] = {}
        self.storage_types: dict[str, str] = {}

    def persistent_load(self, persistent_id: Any) -> Any:
        kind, storage_type, key, *_ = persistent_id
        if kind == "storage":
            self.storage_types[key] = storage_type.name
        return key

    def find_class(self, module: str, name: str) -> type:
        # Protocol 2 writes Python 2's names, and torch looks up Python 3's.
        python3_module = IMPORT_MAPPING.get(module, module)
        full_name = ".".join(NAME_MAPPING.get((module, name), (python3_module, name)))
        self.placeholders.setdefault(full_name, _Placeholder)
        return type("Record", (_CallRecord,), {"name": full_name, "placeholders": self.placeholders})


def scan_zip_file(path: Path) -> dict[str, type]:
    """Return a placeholder class for each global that the file's pickle names."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as member:
            scanner = _PickleScanner(member)
            scanner.load()
    return scanner.placeholders


def load_legacy_file(path: Path) -> Any:
    """Read the non-zip format of torch 1.5 and earlier, which `weights_only=True` rejects."""
    with path.open("rb") as file:
        header = [_PickleScanner(file).load() for _ in range(_LEGACY_HEADER_PICKLE_COUNT)]
        if header[0] != _LEGACY_MAGIC_NUMBER:
            raise ValueError("it was not written by torch.save")
        scanner = _PickleScanner(file)
        content = scanner.load()
        storages = {}
        for key in _PickleScanner(file).load():
            dtype = _STORAGE_DTYPES[scanner.storage_types[key]]
            byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
            if file.tell() + byte_count > path.stat().st_size:
                raise EOFError("the file ends within the data of a tensor")
            storage = torch.empty(byte_count, dtype=torch.uint8)
            file.readinto(storage.numpy().data)
            storages[key] = storage.view(dtype)
    return _rebuild_tensors(content, storages)


def _rebuild_tensors(value: Any, storages: dict[str, Tensor]) -> Any:
    """Replace the records of tensors in nested dicts by views of `storages`."""
    name = value.name if isinstance(value, _CallRecord) else None
    if name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
        key, offset, size, stride, *_ = value.arguments
        return storages[key].as_strided(size, stride, offset)
    if name == "torch._utils._rebuild_parameter":
        return _rebuild_tensors(value.arguments[0], storages)
    # Python 2 passed an OrderedDict its items as an argument.
    if name == "collections.OrderedDict" and value.arguments:
        value = dict(value.arguments[0])
    if isinstance(value, dict):
        return {key: _rebuild_tensors(item, storages) for key, item in value.items()}
    return value


def load_torch_file(path: Path) -> Any:
    """Load a file in either format of `torch.save`, with placeholders for objects that are not allowed."""
    if not zipfile.is_zipfile(path):
        return load_legacy_file(path)
    # The globals that torch allows take priority over these.
    placeholders: list[Any] = [(placeholder, name) for name, placeholder in scan_zip_file(path).items()]
    with torch.serialization.safe_globals(placeholders), warnings.catch_warnings():
        # These precede an error that has the same cause.
        warnings.filterwarnings("ignore", "Detected pickle protocol|.*looks like a TorchScript archive")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
