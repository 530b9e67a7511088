"""The integrity of model files: content digests, and the detection of truncated or corrupt files."""

import json
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import sentencepiece
import xxhash
from transformers.utils.chat_template_utils import _compile_jinja_template

from pr2l.encoders.loading.pickles import load_legacy_file, scan_zip_file
from pr2l.errors import InputError

# transformers replaces some of these by defaults when it cannot parse them, so they are always checked.
REQUIRED_FILE_PATTERNS = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "chat_template.json",
    "chat_template.jinja",
    "model.safetensors*.json",
    "model.safetensors",
    "model*-of-*.safetensors",
    "adapter_model.safetensors",
)
# These may be unused, such as a Git LFS pointer beside safetensors, so they are checked only after a failure.
FALLBACK_FILE_PATTERNS = ("pytorch_model*.json", "pytorch_model*.bin", "adapter_model.bin", "*.model")

_DIGESTED_SUFFIXES = {".bin", ".jinja", ".json", ".model", ".pt", ".safetensors", ".txt"}
_CHUNK_BYTES = 2**22
_HEADER_BYTES = 64
_HEADER_CAUSES = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    b"<!doctype html": "it is an HTML page",
    b"<html": "it is an HTML page",
}


def is_safetensors_file(path: Path) -> bool:
    """Detect the safetensors format, which starts with an 8-byte length and a JSON object."""
    return path.suffix == ".safetensors" or _read_header(path)[8:10] == b'{"'


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _parse_safetensors(path: Path) -> None:
    with safetensors.safe_open(path, "pt"):
        pass


def _parse_torch_file(path: Path) -> None:
    if zipfile.is_zipfile(path):
        scan_zip_file(path)
    elif _read_header(path).startswith(b"PK"):
        raise EOFError("the zip archive has no central directory")
    else:
        load_legacy_file(path)


_PARSERS: dict[str, Callable[[Path], Any]] = {
    ".jinja": lambda path: _compile_jinja_template(path.read_text(encoding="utf-8")),
    ".json": lambda path: json.loads(path.read_text(encoding="utf-8")),
    ".model": lambda path: sentencepiece.SentencePieceProcessor(model_file=str(path)),
}


def find_corruption(path: Path) -> str | None:
    """Return why `path` cannot be parsed in its format, or None if it can."""
    try:
        header = _read_header(path)
        if not header:
            return "it is empty"
        for prefix, cause in _HEADER_CAUSES.items():
            if header.lower().startswith(prefix):
                return cause
        parse_weights = _parse_safetensors if is_safetensors_file(path) else _parse_torch_file
        _PARSERS.get(path.suffix, parse_weights)(path)
    # Each parser has its own exception types.
    except Exception as error:
        return summarize_error(error)
    return None


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`'s message, with the second if the first only introduces a list."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


def check_model_files(model: str, directory: Path, patterns: Iterable[str]) -> None:
    """Raise an `InputError` for the first corrupt file in `directory` that matches one of `patterns`."""
    for pattern in patterns:
        for path in sorted(directory.glob(pattern)):
            if cause := find_corruption(path):
                raise InputError(
                    f"cannot load the model {model!r}: {path} is truncated or corrupt ({cause}). "
                    "Replace it with an intact copy; for a Hub model, run `hf download --force-download`."
                )


def compute_directory_digest(directory: Path) -> str:
    """Return a digest of the weights, configs and tokenizer files in `directory` and its subdirectories."""
    paths_by_name = {}
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        if path.suffix in _DIGESTED_SUFFIXES and not name.startswith("."):
            paths_by_name[name] = path
    return compute_files_digest(paths_by_name)


def compute_files_digest(paths_by_name: Mapping[str, Path]) -> str:
    """Return a digest of the files' names and contents, in the order of `paths_by_name`."""
    digest = xxhash.xxh3_128()
    for name, path in paths_by_name.items():
        digest.update(name.encode())
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()
