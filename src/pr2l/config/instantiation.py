"""Instantiates the classes that settings name. A checkpoint's settings must first pass the trust check."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from pr2l.config.credentials import (
    ARGUMENT_KEYS,
    REDACTED,
    format_path,
    iterate_leaves,
    resolve_constructor_credentials,
)
from pr2l.config.prompt_parsing import install_prompt_parsing
from pr2l.config.yaml_text import dump_yaml, load_yaml
from pr2l.errors import InputError, require

# An environment's or processor's arguments are data, even where they look like a class to build.
jsonargparse.set_parsing_settings(instantiate_subclass_spec_in_any=False)
jsonargparse.set_loader("yaml", load_yaml, (yaml.YAMLError,))
jsonargparse.set_dumper("yaml", dump_yaml)
install_prompt_parsing()


def resolve_namespace(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Return a copy of parsed settings for constructors, with credentials read from the environment."""
    if isinstance(value, jsonargparse.Namespace):
        resolved = jsonargparse.Namespace()
        vars(resolved).update(
            {key: resolve_namespace(item, (*path, key)) for key, item in vars(value).items()}
        )
        return resolved
    if isinstance(value, list) and any(isinstance(item, jsonargparse.Namespace) for item in value):
        return [resolve_namespace(item, path) for item in value]
    return resolve_constructor_credentials(value, path)


def instantiate_stored_settings(settings: Mapping[str, Any], description: str, /, **types: Any) -> Any:
    """Return a namespace with one instance for each of `types`, created from the setting of that name.

    Args:
        settings: A checkpoint's settings, by name.
        description: What is being instantiated, for error messages.
        types: The expected type of each setting to instantiate.
    """
    settings = {name: settings[name] for name in types}
    for path, value in iterate_leaves(settings):
        is_env_setting = not ARGUMENT_KEYS.isdisjoint(path)
        require(
            REDACTED not in str(value) or is_env_setting,
            f"checkpoints store no credentials, so {description} lacks {format_path(path)}. "
            f"Pass an encoder's credential as a keyword argument, such as {path[-1]}=..., "
            "or put the run's config.yaml beside the checkpoint",
        )
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    for name, expected_type in types.items():
        parser.add_argument(f"--{name}", type=expected_type)
    # As for the commands, the settings may name classes in the working directory.
    original_sys_path = sys.path.copy()
    sys.path.append(str(Path.cwd()))
    try:
        return parser.instantiate(resolve_namespace(parser.parse_object(settings)))
    except jsonargparse.ArgumentError as error:
        raise InputError(f"cannot build {description}: {error}") from error
    finally:
        sys.path[:] = original_sys_path
