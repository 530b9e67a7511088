"""Combines a checkpoint's settings, config files and flags, in the same way for every command."""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from pr2l.cli.parser import ConfigParser, convert_parser_error
from pr2l.config.credentials import require_credentials
from pr2l.config.files import read_config, read_layers
from pr2l.config.instantiation import resolve_namespace
from pr2l.config.overlays import ArgumentMerger, is_merged_setting
from pr2l.config.sections import format_section_options, is_section_null
from pr2l.config.yaml_text import dump_inline, expand_scientific_integer
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path

# LightningCLI saves these settings, which pr2l does not have, as null.
_UNUSED_LIGHTNING_SETTINGS = ("weights_only", "optimizer", "lr_scheduler")


def _expand_integer_value(argument: str) -> str:
    """Return `argument` with a value `1e6` replaced by `1000000`, and `'1e6'` in quotes by `1e6`."""
    option, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    unquoted = value[1:-1]
    is_quoted = value in (f"'{unquoted}'", f'"{unquoted}"')
    if is_quoted and expand_scientific_integer(unquoted) != unquoted:
        return option + equals + unquoted
    return option + equals + expand_scientific_integer(value)


def _normalize_flags(arguments: Sequence[str]) -> list[str]:
    """Expand integers, and join `--name value` into `--name=value` for configs and for merged settings."""
    flags = []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        name, equals, value = argument.partition("=")
        is_config = name in ("-c", "--config")
        if is_config or (name.startswith("--") and is_merged_setting(name[2:])):
            text = value if equals else next(remaining_arguments, None)
            require(text is not None, f"{name} needs a value")
            flags.append(f"--config={text}" if is_config else f"{name}={text}")
        else:
            flags.append(_expand_integer_value(argument))
    return flags


def _select_overlays(
    default_options: Sequence[str], layers: list[dict[str, Any]], sections: Mapping[str, str]
) -> list[list[str]]:
    """Return the options of each layer. A section that a layer sets to null loses its previous options."""
    overlays = [list(default_options)]
    for layer in layers:
        for option_name, section_name in sections.items():
            if is_section_null(layer, section_name):
                prefixes = (f"--{option_name}=", f"--{option_name}.")
                overlays = [[flag for flag in flags if not flag.startswith(prefixes)] for flags in overlays]
        overlays.append(format_section_options(layer, sections))
    return overlays


def parse_options(
    parser: ConfigParser,
    arguments: list[str],
    sections: Mapping[str, str],
    default_options: Sequence[str] = (),
) -> Any:
    """Parse the `arguments` of a command other than `fit`, and return a namespace of instantiated values.

    Flags override the files given with `--config`, which override `default_options`.

    Args:
        sections: The dotted name of a config section, by the name of the option that receives it.
        default_options: Options with the lowest precedence, such as those that a checkpoint stores.
    """
    section_names = ", ".join(sections.values())
    parser.add_argument("--config", help=f"Read {section_names} from this config file.")
    config_parser = argparse.ArgumentParser(prog=parser.prog, add_help=False, allow_abbrev=False)
    config_parser.add_argument(
        "-c", "--config", dest="paths", metavar="CONFIG", type=expand_user_path, action="append", default=[]
    )
    configs, flags = config_parser.parse_known_args(arguments)
    layers = [layer for path in configs.paths for layer in read_layers(path)]
    if configs.paths:
        require(
            any(format_section_options(layer, sections) for layer in layers),
            f"{parser.prog} reads {section_names} from a config, "
            f"and finds none in {', '.join(map(str, configs.paths))}",
        )
    merger = ArgumentMerger()
    options = []
    for overlay in [*_select_overlays(default_options, layers, sections), flags]:
        options += merger.merge_flags(_normalize_flags(overlay))
    try:
        namespace = parser.parse_args(options)
        require_credentials(namespace.as_dict())
        return parser.instantiate(resolve_namespace(namespace))
    except (TypeError, ValueError) as error:
        raise convert_parser_error(error) from error


def _remove_unused_settings(layer: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in layer.items()
        if name not in _UNUSED_LIGHTNING_SETTINGS or value is not None
    }


def _expand_config_flag(flag: str, merger: ArgumentMerger) -> list[str]:
    """Return one `--config` option for each layer of the file that `flag` names."""
    path = expand_user_path(flag.removeprefix("--config="))
    layers = [merger.merge_config(_remove_unused_settings(layer)) for layer in read_layers(path)]
    if layers == [read_config(path)]:
        # jsonargparse resolves a class's relative paths against a file, but not against inline text.
        return [f"--config={path}"]
    return [f"--config={dump_inline(layer)}" for layer in layers if layer]


def expand_training_options(default_options: list[str], arguments: list[str]) -> list[str]:
    """Return the options for `LightningCLI`: `default_options`, then each config's layers and each flag."""
    merger = ArgumentMerger()
    options = merger.merge_flags(default_options)
    groups = itertools.groupby(_normalize_flags(arguments), lambda flag: flag.startswith("--config="))
    for are_configs, flags in groups:
        if are_configs:
            for flag in flags:
                options += _expand_config_flag(flag, merger)
        else:
            options += merger.merge_flags(list(flags))
    return options
