"""Loads a state dict into a network, with a short error if it does not match."""

from collections.abc import Mapping

from torch import Tensor, nn

from pr2l.errors import require

_MAX_LISTED_NAMES = 4


def load_weights(
    module: nn.Module, weights: Mapping[str, Tensor], source: object, prefixes: tuple[str, ...] = ("",)
) -> None:
    """Load the `weights` whose names start with one of `prefixes`. Their names and shapes must match.

    Args:
        source: The origin of `weights`, such as a path, for the error message.
    """
    expected = {name: weight for name, weight in module.state_dict().items() if name.startswith(prefixes)}
    actual = {name: weight for name, weight in weights.items() if name.startswith(prefixes)}
    common_names = expected.keys() & actual.keys()
    mismatched_names = {
        "missing": expected.keys() - actual.keys(),
        "unexpected": actual.keys() - expected.keys(),
        "with a different shape": {
            name for name in common_names if expected[name].shape != actual[name].shape
        },
    }
    problems = [
        f"{len(names)} {mismatch}, such as {sorted(names)[:_MAX_LISTED_NAMES]}"
        for mismatch, names in mismatched_names.items()
        if names
    ]
    require(not problems, f"the weights in {source} do not match the network: {'; '.join(problems)}")
    module.load_state_dict(actual, strict=False)
