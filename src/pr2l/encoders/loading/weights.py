"""Reads published weight files, without running code from them."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from pr2l.encoders.loading.hub import download_hub_file
from pr2l.encoders.loading.model_files import (
    compute_files_digest,
    find_corruption,
    is_safetensors_file,
    summarize_error,
)
from pr2l.encoders.loading.pickles import load_torch_file
from pr2l.errors import InputError, require
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.weights import load_weights

RANDOM = "random"


def _read_file(path: Path) -> Any:
    try:
        return safetensors.torch.load_file(path) if is_safetensors_file(path) else load_torch_file(path)
    except MemoryError:
        raise
    # Each file format has its own exception types.
    except Exception as error:
        if cause := find_corruption(path):
            raise InputError(
                f"the weight file {path} is truncated or corrupt ({cause}). Download it again."
            ) from error
        # torch wraps the unpickler's message in advice to disable weights_only.
        cause = summarize_error(error.__context__ or error).partition(". ")[0]
        if isinstance(error, pickle.UnpicklingError):
            raise InputError(
                f"{path} holds more than tensors and plain data, or uses a pickle protocol above 2 "
                f"({cause}). Save its state_dict with torch.save's defaults or as safetensors."
            ) from error
        raise InputError(f"cannot read the weight file {path}: {cause}") from error


def read_weights(
    path: Path, sections: Sequence[str] = (), strip_prefixes: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Return the tensors of a weight file by name.

    Args:
        path: File in safetensors format, or in a format of `torch.save`.
        sections: Keys of the nested dictionaries that hold the tensors, outermost first. A key that the
            file does not have is skipped.
        strip_prefixes: Prefixes to remove from the names of the tensors, in this order.
    """
    content = _read_file(path)
    for section in sections:
        if isinstance(content, Mapping):
            content = content.get(section, content)
    weights = {}
    if isinstance(content, Mapping):
        weights = {name: weight for name, weight in content.items() if isinstance(weight, Tensor)}
    require(weights, f"{path} does not hold this model's weights")
    for prefix in strip_prefixes:
        weights = {name.removeprefix(prefix): weight for name, weight in weights.items()}
    return weights


@dataclass(frozen=True)
class WeightFile:
    """A file of weights, or random weights. It is identified by its content, so it may move."""

    name: str  # an absolute path, `owner/repository/file` on the Hub, or `random`
    path: Path | None  # None for random weights
    digest: str

    @classmethod
    def find(cls, name: str) -> Self:
        """Resolve `name`, which is a path, `owner/repository/file` on the Hugging Face Hub, or `random`."""
        if name == RANDOM:
            return cls(name, None, RANDOM)
        path = expand_user_path(name)
        if path.is_file():
            name = str(path.resolve())
        else:
            is_hub_name = len(path.parts) > 2 and not path.is_absolute() and not Path(path.parts[0]).exists()
            require(
                is_hub_name,
                f"there are no weights at {name}: download the published file to it, or set another path",
            )
            path = download_hub_file("/".join(path.parts[:2]), "/".join(path.parts[2:]), None)
        return cls(name, path, compute_files_digest({"": path}))

    def build_network(
        self,
        create_network: Callable[[Mapping[str, Tensor]], nn.Module],
        sections: Sequence[str] = (),
        strip_prefixes: Sequence[str] = (),
        include_prefixes: tuple[str, ...] = ("",),
    ) -> Any:
        """Create a network, load the weights into it, and freeze it.

        Args:
            create_network: Creates a network with the sizes of the given weights. For random weights, it
                is given an empty mapping.
            sections: See `read_weights`.
            strip_prefixes: See `read_weights`.
            include_prefixes: Only the weights whose names start with one of these prefixes are loaded.
        """
        weights = read_weights(self.path, sections, strip_prefixes) if self.path else {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                network = create_network(weights)
            except KeyError as error:
                raise InputError(f"the weights in {self.path} do not fit: {error} is missing") from error
        if self.path:
            load_weights(network, weights, self.path, include_prefixes)
        return network.requires_grad_(False).eval()


class WeightFilesMixin:
    """Derives an encoder's settings and pinned arguments from its weight files."""

    # Each key is the name of the constructor argument that selects the file.
    weight_files: dict[str, WeightFile]

    def settings(self) -> dict[str, Any]:
        return {argument: file.digest for argument, file in self.weight_files.items()}

    def get_pinned_arguments(self) -> dict[str, Any]:
        return {argument: file.name for argument, file in self.weight_files.items()}
