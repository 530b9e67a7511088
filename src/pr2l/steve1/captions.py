"""The data module of `Prior`: clips with captions."""

import json
import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.data import Collection, Examples, TrajectoryStore
from pr2l.data.collection import collect_trajectories
from pr2l.envs.config import EnvConfig
from pr2l.errors import require, require_between
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.seeding import Split
from pr2l.runtime.source_digests import hash_text
from pr2l.steve1.caption_sources import CaptionedClip, caption_episodes, merge_captions, read_pairs_file
from pr2l.steve1.caption_splits import assign_split, find_version_1_splits, merge_splits
from pr2l.steve1.embedders import GoalEmbedder

_SPLITS: tuple[Split, ...] = ("test", "validation", "train")

log = logging.getLogger(__name__)


class CaptionedClips(Examples):
    """Captioned clips from a `pairs` file, from the ends of recorded episodes, or from both.

    Args:
        embedder: The model that embeds clips and captions. It must equal the policy's embedder.
        pairs: Path of a JSON Lines file. Each line has a `text`, a `clip` (the path of an image or a video,
            relative to the file), and optionally `end`, the index of the clip's last frame.
        trajectories: Directory of recorded episodes, whose last frames become clips. Failed episodes are
            skipped.
        templates: Caption templates, which are assigned to the episodes in rotation. `{name}` is filled from
            an episode's last `info`.
        env: The environment in which `collect` records the episodes.
        collect: Settings for recording the episodes. With null, `trajectories` must already exist.
        held_out: Fraction of the clips that is held out for validation. The test split has the same size.
    """

    def __init__(
        self,
        embedder: GoalEmbedder,
        pairs: str | None = None,
        trajectories: str | None = None,
        templates: list[str] | None = None,
        env: EnvConfig | None = None,
        collect: Collection | None = None,
        held_out: float = 0.1,
    ) -> None:
        super().__init__(num_workers=0)
        require(pairs or trajectories, "the prior needs data.pairs or data.trajectories")
        require(bool(trajectories) == bool(templates), "data.trajectories and data.templates need each other")
        require(not collect or (env and trajectories), "data.collect needs data.env and data.trajectories")
        require_between(0.001, 0.4, held_out=held_out)
        self.embedder = embedder
        self._pairs_path = pairs
        self._held_out_fraction = held_out
        self._store = TrajectoryStore(trajectories) if trajectories else None
        self._templates = templates or []
        self._env = env
        self._collection = collect
        self._restored_splits: dict[str, Split] = {}

    @cached_property
    def _sources(self) -> tuple[list[CaptionedClip], list[CaptionedClip]]:
        """The lines of `pairs`, and the captioned episodes."""
        clip_length = self.embedder.clip_length
        pairs = read_pairs_file(expand_user_path(self._pairs_path), clip_length) if self._pairs_path else []
        if self._store is None:
            return pairs, []
        if self._env and self._collection:
            collect_trajectories(self._store, self._env, self._collection, self.ranks)
        return pairs, caption_episodes(self._store, self._templates, clip_length)

    @cached_property
    def _clips(self) -> dict[Split, list[CaptionedClip]]:
        pairs, episodes = self._sources
        clips: dict[Split, list[CaptionedClip]] = {split: [] for split in _SPLITS}
        # The sources fill the splits in opposite orders, so that any three clips cover all of them.
        for source, first_splits in ((merge_captions(pairs), _SPLITS), (episodes, _SPLITS[::-1])):
            for index, clip in enumerate(source):
                default_split = assign_split(index, self._held_out_fraction, first_splits)
                clips[self._restored_splits.get(clip.key) or default_split].append(clip)
        clip_count = sum(map(len, clips.values()))
        require(
            clip_count >= 3, f"the prior needs a clip for each of three splits, but there are {clip_count}"
        )
        # The order of the clips is part of a run, so a resume repeats it.
        positions = {key: position for position, key in enumerate(self._restored_splits)}
        for split_clips in clips.values():
            split_clips.sort(key=lambda clip: positions.get(clip.key, len(positions)))
        return clips

    def state_dict(self) -> dict[str, Any]:
        splits = {clip.key: split for split, clips in self._clips.items() for clip in clips}
        # A clip that was removed from the data stays listed, as it may be added again.
        return super().state_dict() | {"splits": self._restored_splits | splits}

    def restore_splits(self, checkpoint: Mapping[str, Any], evaluated_path: Path | None) -> None:
        # Lightning stores the result of `state_dict` under the name of the class.
        if splits := checkpoint.get(type(self).__qualname__, {}).get("splits"):
            self._restored_splits = splits
        else:
            metadata = CheckpointMetadata.from_checkpoint(checkpoint)
            self._restored_splits = self._recover_version_1_splits(metadata, evaluated_path)

    def _recover_version_1_splits(
        self, metadata: CheckpointMetadata, evaluated_path: Path | None
    ) -> dict[str, Split]:
        """Reconstruct the splits of a checkpoint that stores only its number of training examples."""
        if metadata.example_count is None:
            return {}
        arguments = metadata.config["data"]["init_args"]
        pairs, episodes = self._sources
        pair_keys = [clip.key for clip in pairs]
        episode_keys = [clip.key for clip in episodes] if arguments.get("trajectories") else []
        growing_keys, fixed_keys = (pair_keys, episode_keys) if arguments.get("pairs") else (episode_keys, [])
        matches = find_version_1_splits(
            growing_keys, fixed_keys, arguments["held_out"], metadata.example_count
        )
        candidates = []
        for length, splits in matches:
            if length == len(growing_keys) and not self._is_pairs_file_newer(evaluated_path):
                return splits
            candidates.append(splits)
        is_same_data = arguments.get("pairs") == self._pairs_path and bool(self._pairs_path or episode_keys)
        require(
            candidates or not (evaluated_path and is_same_data),
            "the clips have been removed or changed since the prior was trained, and its checkpoint does not "
            "list its training clips, so they cannot be kept out of the test. Restore the data, train the "
            "prior again, or test on a file of new clips with --data.pairs FILE",
        )
        if len(candidates) > 1 and self.ranks.is_global_zero:
            log.info(
                "The checkpoint does not list its training clips, so all that may be among them are excluded."
            )
        return merge_splits(candidates)

    def _is_pairs_file_newer(self, checkpoint_path: Path | None) -> bool:
        if not (self._pairs_path and checkpoint_path and checkpoint_path.is_file()):
            return False
        return expand_user_path(self._pairs_path).stat().st_mtime > checkpoint_path.stat().st_mtime

    def _embed_clips(self, split: Split) -> list[Tensor]:
        """Embed this rank's shard of a split's clips, and return the embeddings of all ranks."""
        clips = self._clips[split]
        ranks = self.ranks
        self.embedder.set_default_device(ranks.device)
        indices = ranks.get_shard(len(clips))
        local_embeddings = []
        with create_progress_bar(
            f"Embedding {split} clips", len(indices), "clips", ranks.is_global_zero
        ) as bar:
            for index in indices:
                local_embeddings.append(self.embedder.embed_clips([clips[index].read()])[0])
                bar.update()
        return [embedding for shard in ranks.gather(local_embeddings) for embedding in shard]

    def examples(self, split: Split) -> list[tuple[Tensor, Tensor]]:
        """Return the text embedding and the clip embedding of each caption."""
        clips = self._clips[split]
        sentences = []
        clip_embeddings = []
        for clip, embedding in zip(clips, self._embed_clips(split), strict=True):
            sentences += clip.sentences
            clip_embeddings += [embedding] * len(clip.sentences)
        if split == "train":
            self.training_digest = hash_text(json.dumps([[clip.key, clip.sentences] for clip in clips]))
        return list(zip(self.embedder.embed_sentences(sentences), clip_embeddings, strict=True))

    def collate(self, examples: list[Any]) -> TensorDict:
        text_embeddings, clip_embeddings = zip(*examples, strict=True)
        return TensorDict(text=torch.stack(text_embeddings), visual=torch.stack(clip_embeddings))
