"""Reads the settings that `lightning fit` would run with."""

import io
from contextlib import redirect_stdout

import pytest

from pr2l import cli
from pr2l.config.yaml_text import load_yaml


def load_printed_config(*options):
    """Return the parsed output of `lightning fit --print_config` with `options`."""
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit):
        cli.run(["fit", *map(str, options), "--print_config"])
    return load_yaml(output.getvalue())
