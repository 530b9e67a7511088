"""Reads config files, with the files that they include or extend."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from pr2l.config.credentials import REDACTED, restore_credentials
from pr2l.config.yaml_text import StructureError, load_yaml
from pr2l.errors import InputError, require
from pr2l.runtime.files import expand_user_path

_MAX_BYTES = 10**6
_MAX_LAYERS = 50
_SUSPECT_CHARACTERS = {
    "\t": "a tab: indent with spaces",
    "\N{NO-BREAK SPACE}": "a no-break space: use an ordinary space",
    "```": "a Markdown fence: remove it",
}
# jsonargparse accepts the name of a file in place of these sections. The values are their subsections.
_AGENT_SECTIONS: dict[str, Any] = {
    name: {} for name in ("env", "collect", "encoder", "policy", "readout", "evaluation")
}
_MODEL_SECTIONS = _AGENT_SECTIONS | {"init_args": _AGENT_SECTIONS}
_SECTIONS = {"model": _MODEL_SECTIONS, "data": _MODEL_SECTIONS, "trainer": {}, "env": {}}


def _describe_suspect_character(text: str) -> str:
    """Describe the first of `_SUSPECT_CHARACTERS` in `text`, which libyaml's errors do not show."""
    for line_number, line in enumerate(text.splitlines(), start=1):
        for characters, description in _SUSPECT_CHARACTERS.items():
            if characters in line:
                return f"\nLine {line_number} has {description}."
    return ""


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in the YAML file at `path`, without resolving `extends`."""
    try:
        with path.open(encoding="utf-8") as file:
            text = file.read(_MAX_BYTES + 1)
        require(len(text) <= _MAX_BYTES, f"{path} is larger than 1 MB, the limit for a config")
        config = load_yaml(text)
    except InputError:
        raise
    except OSError as error:
        hint = " (`pr2l init` copies the shipped configs here)" if path.parts[:1] == ("configs",) else ""
        raise InputError(f"cannot read the config {path}: {error.strerror}{hint}") from error
    except StructureError as error:
        raise InputError(f"{path}: {error}") from error
    except yaml.YAMLError as error:
        cause = str(error).replace('in "<unicode string>",', "in") + _describe_suspect_character(text)
        raise InputError(f"{path} is not valid UTF-8 YAML: {cause}") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 YAML: {error}") from error
    require(
        isinstance(config, dict), f"{path} must contain a mapping of settings, got {type(config).__name__}"
    )
    return config


def read_subconfig(value: str, directory: Path = Path()) -> Any:
    """Return the settings in the file that `value` names, or else `value`."""
    path = directory / expand_user_path(value)
    return read_config(path) if os.path.isfile(path) else value  # noqa: PTH113 (no error for a long name)


def _inline_subconfigs(config: Mapping[str, Any], sections: Mapping[str, Any], directory: Path) -> Any:
    """Return `config` with each of `sections` that names a file replaced by that file's settings."""
    inlined = dict(config)
    for key in config.keys() & sections.keys():
        value = config[key]
        value_directory = directory
        if isinstance(value, str):
            value_directory = (directory / expand_user_path(value)).parent
            value = read_subconfig(value, directory)
        if isinstance(value, Mapping):
            inlined[key] = _inline_subconfigs(value, sections[key], value_directory)
    return inlined


def _resolve_base_paths(extends: Any, config_path: Path) -> list[Path]:
    """Return the paths that the `extends` value of the config at `config_path` names."""
    names = extends if extends and isinstance(extends, list) else [extends]
    base_paths = []
    for name in names:
        require(isinstance(name, str), f"{config_path}: extends must name a config, or list several")
        base_path = config_path.parent / expand_user_path(name)
        exists = os.path.exists(base_path)  # noqa: PTH110 (no error for a long name)
        require(exists, f"{config_path} extends {base_path}, which does not exist")
        base_paths.append(base_path)
    return base_paths


def read_layers(path: Path) -> list[dict[str, Any]]:
    """Return the settings of each file that the config at `path` `extends`, followed by its own settings."""
    layers: list[dict[str, Any]] = []
    pending_paths = [path]
    while pending_paths:
        require(len(layers) < _MAX_LAYERS, f"{path} extends itself, or more than {_MAX_LAYERS} files")
        layer_path = pending_paths.pop()
        layer = _inline_subconfigs(read_config(layer_path), _SECTIONS, layer_path.parent)
        if "extends" in layer:
            pending_paths += _resolve_base_paths(layer.pop("extends"), layer_path)
        layers.insert(0, layer)
    return layers


def read_credentials(stored_config: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return a checkpoint's config with the credentials that the configs in `run_directory` hold."""
    if REDACTED not in repr(stored_config):
        return stored_config
    # The config of the latest resume comes first, because it may have replaced a credential.
    paths = sorted(
        run_directory.glob("config-from-step-*.yaml"), key=lambda path: (len(path.name), path.name)
    )
    for path in [*reversed(paths), run_directory / "config.yaml"]:
        with suppress(InputError):
            stored_config = restore_credentials(stored_config, read_config(path))
    return stored_config
