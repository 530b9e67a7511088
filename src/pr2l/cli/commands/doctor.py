"""`pr2l doctor`."""

import importlib.metadata

from pr2l.cli.options import parse_options
from pr2l.cli.parser import ConfigParser
from pr2l.envs.config import EnvConfig
from pr2l.envs.diagnostics import check_environment, find_installed_simulators, find_remedy
from pr2l.errors import Pr2lError, require

_REPORTED_PACKAGES = ("pr2l", "torch", "transformers", "lightning", "torchrl", "gymnasium")


def run_command(arguments: list[str]) -> None:
    """Check one environment or every installed simulator, and print a line for each."""
    parser = ConfigParser(
        prog="pr2l doctor",
        description="Start each installed simulator in a worker process, render a frame, and take a step.",
    )
    parser.add_argument("--env", type=EnvConfig, help="Check only this environment.")
    selected_env = parse_options(parser, arguments[1:], {"env": "model.env"}).env
    require(
        selected_env.name or not arguments[1:],
        "the options name no environment: set env.id or env.factory",
    )
    env_configs = {selected_env.name: selected_env} if selected_env.name else find_installed_simulators()

    print(", ".join(f"{package} {importlib.metadata.version(package)}" for package in _REPORTED_PACKAGES))
    failed_names = []
    for name, env_config in env_configs.items():
        try:
            summary, env_spec = check_environment(env_config)
            print(f"ok      {name}: {summary}")
            if selected_env.name:
                print(env_spec.describe_inputs())
        except Pr2lError as error:
            failed_names.append(name)
            print(f"FAILED  {name}: {error}")
            if remedy := find_remedy(error):
                print(f"  To fix it, {remedy}.")
    if failed_names:
        raise Pr2lError(f"these environments failed the check: {', '.join(failed_names)}")
