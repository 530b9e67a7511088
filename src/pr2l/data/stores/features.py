"""Memory-mapped encoded trajectories, which are sufficient for offline training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from pr2l.data.stores.base import Store
from pr2l.data.stores.lookup import (
    REVISIONS_DIRECTORY,
    create_unused_store,
    list_encoded_stores,
    list_stores,
    select_store,
)
from pr2l.data.stores.trajectories import Trajectory, TrajectoryStore
from pr2l.encoders import FeatureExtractor
from pr2l.encoders.pca import PCA
from pr2l.errors import InputError, require
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.files import write_atomically
from pr2l.runtime.ranks import Ranks


@dataclass(frozen=True)
class EncodedTrajectory:
    """An episode of T steps.

    It has the frames of every `FeatureStore.frame_stride`-th of the first T observations, starting with the
    first. If it was truncated and needs a bootstrap, the frames of the last observation follow.
    """

    tokens: Tensor  # [total token count of all frames, width]
    lengths: Tensor  # [frames]: the token count of each frame
    extras: Tensor  # [T or T + 1, extras_size], for any frame stride
    actions: Tensor  # [T, dimensions]
    labels: Tensor  # [T, dimensions]
    rewards: Tensor  # [T]

    def split_frames(self) -> Sequence[Tensor]:
        """Return the [token_count, width] tokens of each frame."""
        return self.tokens.split(self.lengths.tolist())


class FeatureStore(Store):
    """A directory with the features of each trajectory of one `TrajectoryStore`."""

    kind = "features"
    remedy = "run `pr2l embed` or `lightning fit` with their config"

    @classmethod
    def locate(
        cls,
        directory: str | Path | None,
        trajectories: TrajectoryStore | None,
        feature_extractor: FeatureExtractor,
        ranks: Ranks | None = None,
        frame_stride: int = 1,
    ) -> Self:
        """Return the store for these features, which may not be built yet.

        Args:
            directory: The store's directory. With None, a subdirectory of `trajectories` is used.
            trajectories: The source of the features. It can be None if `directory` holds finished features.
            frame_stride: The number of steps between encoded observations.
        """
        settings = cls.get_settings(trajectories, feature_extractor, frame_stride)
        encoder = feature_extractor.encoder
        pca_checksum = compute_checksum(feature_extractor.pca.state_dict()) if feature_extractor.pca else None
        # The suffix distinguishes a store whose PCA came from a checkpoint, and possibly from other data.
        suffix = f"-{pca_checksum[:8]}" if pca_checksum else ""
        explicit_store = None if directory is None else cls(directory)
        if explicit_store is None:
            assert trajectories is not None
            parent = trajectories.directory / "features"
            stores = list_encoded_stores(cls, parent, settings, encoder)
        else:
            if trajectories is None:
                settings["trajectories"] = explicit_store.plan["settings"]["trajectories"]
            explicit_store._require_inputs(settings, pca_checksum, has_trajectories=trajectories is not None)
            parent = explicit_store.directory / REVISIONS_DIRECTORY
            stores = list(list_stores(cls, parent, settings))
        candidates = [
            store
            for store in stores
            if store.directory.name.partition("-")[2] in ("", suffix[1:]) and store._has_pca(pca_checksum)
        ]
        if explicit_store is not None and explicit_store.is_initialized:
            candidates.insert(0, explicit_store)

        def create_store() -> Any:
            if explicit_store is not None and not explicit_store.is_initialized:
                return explicit_store
            if explicit_store is not None and trajectories is None:
                explicit_store.compare_source().require_compatible(
                    f"the encoder's source code has changed since {explicit_store.directory} was built",
                    "Restore that code, or set data.trajectories so that the features can be rebuilt.",
                )
            return create_unused_store(cls, parent, settings, encoder.source_digests, suffix)

        store = select_store(candidates, encoder.source_digests, create_store, ranks or Ranks())
        # A store that is not built yet has no plan to read it from.
        store.frame_stride = frame_stride
        return store

    def _has_pca(self, pca_checksum: str | None) -> bool:
        """Return whether the store can hold the features of that PCA. None stands for any PCA."""
        return pca_checksum is None or self.pca_checksum in (None, pca_checksum)

    def _require_inputs(
        self, settings: dict[str, Any], pca_checksum: str | None, has_trajectories: bool
    ) -> None:
        new_directory = self.find_unused_sibling()
        condition = "" if has_trajectories else "set data.trajectories and "
        remedy = (
            f"For new features, {condition}set data.features to {new_directory}. "
            f"`lightning fit` builds them, or build them first with: "
            f"pr2l embed --config YOUR.yaml --out {new_directory}"
        )
        self.require_settings(settings, remedy)
        require(
            self._has_pca(pca_checksum), f"{self.directory} has another PCA than the checkpoint. {remedy}"
        )

    @staticmethod
    def get_settings(
        trajectories: TrajectoryStore | None, feature_extractor: FeatureExtractor, frame_stride: int = 1
    ) -> dict[str, Any]:
        """Return all settings that determine the features, as `plan.json` stores them."""
        trajectories_digest = None if trajectories is None else trajectories.digest
        settings = feature_extractor.fingerprint() | {"trajectories": trajectories_digest}
        # The default is omitted, because the settings determine the store's name.
        if frame_stride > 1:
            settings["frame_stride"] = frame_stride
        return settings

    @cached_property
    def frame_stride(self) -> int:
        """The number of steps between encoded observations."""
        return self.plan["settings"].get("frame_stride", 1)

    @property
    def frames_per_observation(self) -> int:
        """The number of stored frames of an observation: one for each pair of an image and a prompt."""
        prompt = self.plan["settings"].get("prompt")
        return self.env_spec.image_count * (len(prompt) if isinstance(prompt, list) else 1)

    @property
    def _pca_path(self) -> Path:
        return self.directory / "pca.safetensors"

    def read_pca(self) -> PCA | None:
        if not self._pca_path.exists():
            return None
        try:
            with safetensors.safe_open(self._pca_path, "pt") as file:
                pca = PCA(file.get_tensor("mean").clone(), file.get_tensor("components").clone())
                if compute_checksum(pca.state_dict()) == file.metadata()["checksum"]:
                    return pca
        except (KeyError, TypeError, safetensors.SafetensorError):
            pass
        raise InputError(f"{self._pca_path} is corrupt. Delete {self.directory}, then {self.remedy}")

    @property
    def pca_checksum(self) -> str | None:
        pca = self.read_pca()
        return compute_checksum(pca.state_dict()) if pca else None

    def write_pca(self, pca: PCA) -> None:
        tensors = pca.state_dict()
        write_atomically(
            self._pca_path, safetensors.torch.save(tensors, {"checksum": compute_checksum(tensors)})
        )

    def add(self, episode_index: int, trajectory: Trajectory, tokens: Tensor, lengths: Sequence[int]) -> int:
        """Write the features of `trajectory`, and return their size in bytes.

        Args:
            tokens: The [token_count, width] tokens of all frames, on the CPU.
            lengths: The token count of each frame.
        """
        tensors = trajectory.to_step_tensors() | {"tokens": tokens, "lengths": torch.tensor(lengths)}
        summary = {
            "steps": len(trajectory.actions),
            "start_digest": trajectory.decode_observation(0).compute_digest(),
        }
        return self.write_trajectory(episode_index, tensors, summary)

    def __getitem__(self, index: int) -> EncodedTrajectory:
        return EncodedTrajectory(**self.read_tensors(index))


class FeatureSubset(FeatureStore):
    """A view of the trajectories of `features` at `indices`, which it numbers from 0. It changes no file."""

    def __init__(self, features: FeatureStore, indices: Sequence[int]) -> None:
        super().__init__(features.directory)
        self._features = features
        self._indices = indices
        self.entries = [features.entries[index] for index in indices]

    def __getitem__(self, index: int) -> EncodedTrajectory:
        return self._features[self._indices[index]]
