"""Maps an environment's observations and actions to those of a policy. It runs on Python 3.9."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from pr2l.envs.box_actions import BoxActions, describe_box
from pr2l.envs.entries import ROOT_KEY, flatten_space, flatten_value, select_prompt_fields
from pr2l.envs.extras import (
    CATEGORICAL_SPACES,
    NUMERIC_SPACES,
    describe_extra,
    get_categories,
    get_extra_shape,
    read_extra,
)
from pr2l.envs.images import describe_images, has_alpha, is_image, is_spatial, read_images
from pr2l.errors import InputError, require

RENDER_KEY = "render"
INFO_PREFIX = "info."
MAX_ACTIONS = 100_000
MAX_EXTRAS = 100_000
MAX_IMAGES = 64


@dataclass
class Observation:
    """The input of an actor at one step, in the same format for every environment."""

    rgb: np.ndarray  # uint8 [height, width, 3], the newest frame of the first image entry
    extras: np.ndarray  # float32 [extras_size], the non-visual entries
    fields: dict[str, str]  # the values that fill a prompt template's `{name}` fields
    expert_action: list[float] | None = None  # the expert's action, if the expert was queried
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # the entries in `env.arrays`, unchanged
    additional_images: list[np.ndarray] = field(default_factory=list)  # older frames and other cameras

    @property
    def images(self) -> list[np.ndarray]:
        return [self.rgb, *self.additional_images]

    def compute_digest(self) -> str:
        """Return a 64-bit hexadecimal digest of the images and the extras."""
        digest = hashlib.sha256()
        for array in (*self.images, self.extras):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]


def list_images(observations: Sequence[Observation]) -> tuple[list[np.ndarray], list[dict[str, str]]]:
    """Return the images of all `observations` in order, and the prompt fields of each image."""
    images = [image for observation in observations for image in observation.images]
    fields = [observation.fields for observation in observations for _ in observation.images]
    return images, fields


@dataclass
class EnvSpec:
    """Describes an environment's observations and actions, and converts them to and from a policy's format.

    The fields are plain data that checkpoints and stores save, so that an agent can act on raw observations
    without the environment. Within pr2l an action is flat: it has one zero-based index for each dimension of
    a discrete space, or one number in the environment's own units for each dimension of a Box.

    Attributes:
        image_key: The key of the first image entry.
        extras: The non-visual entries, as `pr2l.envs.extras` describes them.
        action_counts: The number of actions in each action dimension. It is empty for a Box.
        action_starts: The value of the first action in each action dimension.
        action_shape: The shape of the action space, which is empty for a Discrete space.
        images: All image entries, as `pr2l.envs.images` describes them. Version 1 of the stored formats has
            none, and reads `image_key` as a single image.
        ignored: The reason why each other entry does not reach the policy.
        action_box: A Box action space as `pr2l.envs.box_actions` describes it, or None for a discrete space.
    """

    image_key: str
    extras: list[dict[str, Any]]
    action_counts: list[int]
    action_starts: list[int]
    action_shape: list[int]
    images: list[dict[str, Any]] | None = None
    ignored: dict[str, str] = field(default_factory=dict)
    action_box: dict[str, Any] | None = None

    @classmethod
    def from_spaces(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        image_key: str | Sequence[str] | None = None,
        extras: Sequence[str] | None = None,
        angles: Sequence[str] = (),
        scales: Mapping[str, float] | None = None,
        info_extras: Sequence[str] = (),
        image_layout: str | Mapping[str, str] | None = None,
        stack_size: int | None = None,
    ) -> EnvSpec:
        """Create the spec of an environment from its spaces and the `EnvConfig` settings of the same names.

        `stack_size` is the number of frames that a frame-stacking wrapper stacks, or None without one.
        """
        action_fields = _describe_action_space(action_space)
        entries = flatten_space(observation_space)
        images = _select_images(entries, image_key, image_layout, stack_size)
        if extras is None:
            extras = [key for key, space in entries.items() if _is_default_extra(key, space, stack_size)]
        env_spec = cls(
            image_key=images[0]["key"],
            extras=_select_extras(entries, extras, info_extras, angles, scales or {}),
            action_shape=list(action_space.shape or ()),
            images=images,
            ignored=_list_ignored_entries(entries, images, extras, stack_size),
            **action_fields,
        )
        require(
            env_spec.extras_size <= MAX_EXTRAS,
            f"env.extras may hold {MAX_EXTRAS:,} numbers at most; got {env_spec.extras_size:,}",
        )
        require(
            env_spec.image_count <= MAX_IMAGES,
            f"an observation may hold {MAX_IMAGES} images at most; got {env_spec.image_count}",
        )
        return env_spec

    @property
    def image_entries(self) -> list[dict[str, Any]]:
        return self.images or [_describe_frame(self.image_key)]

    @property
    def image_counts(self) -> dict[str, int]:
        """The number of images in each image entry."""
        return {entry["key"]: entry["count"] for entry in self.image_entries}

    @property
    def image_count(self) -> int:
        return sum(self.image_counts.values())

    @property
    def needs_render(self) -> bool:
        return RENDER_KEY in self.image_counts

    @property
    def extras_size(self) -> int:
        return sum(math.prod(shape) for shape in self.extra_shapes.values())

    @property
    def extra_shapes(self) -> dict[str, list[int]]:
        """The shape of each extra's slice of `Observation.extras`, in order."""
        return {extra["key"]: get_extra_shape(extra) for extra in self.extras}

    @property
    def numeric_extra_keys(self) -> list[str]:
        """The keys of the extras that are neither categories nor angles, and so have an arbitrary scale."""
        return [extra["key"] for extra in self.extras if "size" in extra and not extra.get("angle")]

    @property
    def is_continuous(self) -> bool:
        return self.action_box is not None

    @property
    def action_size(self) -> int:
        """The number of dimensions of one action."""
        return math.prod(self.action_shape) if self.is_continuous else len(self.action_counts)

    @property
    def box_actions(self) -> BoxActions:
        assert self.action_box is not None
        return BoxActions(self.action_box)

    @property
    def has_finite_bounds(self) -> bool:
        return not self.is_continuous or self.box_actions.is_bounded

    def describe_inputs(self) -> str:
        """Return a summary of the entries that the policy receives, and of those that are ignored."""
        images = [
            key if count == 1 else f"{key} ({count} stacked frames)"
            for key, count in self.image_counts.items()
        ]
        extras = [f"{key} ({math.prod(shape)})" for key, shape in self.extra_shapes.items()]
        lines = ["The policy receives:", f"  images: {', '.join(images)}"]
        lines.append(f"  numbers: {', '.join(extras) or 'none'}")
        lines.extend(f"  ignored: {key} ({reason})" for key, reason in self.ignored.items())
        return "\n".join(lines)

    def fill_missing_bounds(self, other: EnvSpec) -> EnvSpec:
        """Return this spec with the Box of `other` if its own has no bound, as in imported data."""
        if self.action_box is None or other.action_box is None or self.action_shape != other.action_shape:
            return self
        has_bound = any(bound is not None for bound in self.action_box["low"] + self.action_box["high"])
        return self if has_bound else replace(self, action_box=other.action_box)

    def require_same_inputs(self, other: EnvSpec, name: str) -> None:
        """Reject `other`, which `name` provides, unless a policy gets the same inputs and actions from it."""
        expected = self.fill_missing_bounds(other)._get_signature()
        actual = other.fill_missing_bounds(self)._get_signature()
        differences = [
            f"  {key}: {expected[key]} -> {actual[key]}" for key in expected if expected[key] != actual[key]
        ]
        heading = f"{name} does not fit the policy (expected -> actual):"
        require(not differences, "\n".join([heading, *differences]))

    def _get_signature(self) -> dict[str, Any]:
        return {
            "image_key, with each entry's image count": list(self.image_counts.items()),
            "extras": self.extras,
            "action_counts": self.action_counts,
            "action_starts": self.action_starts,
            "action_shape": self.action_shape,
            "action bounds": self.action_box and (self.action_box["low"], self.action_box["high"]),
        }

    def convert_observation(
        self, observation: Any, info: Mapping[str, Any], frame: Any = None
    ) -> Observation:
        """Convert an environment's raw `observation` and `info` to an `Observation`.

        Args:
            observation: An element of the environment's observation space.
            info: The `info` that was returned with `observation`.
            frame: The result of `render()`, or else an image that replaces the first image entry. A mapping
                gives such an image for each of its keys.
        """
        if frame is None or isinstance(frame, Mapping):
            frames = frame or {}
        else:
            frame_key = RENDER_KEY if self.needs_render else self.image_key
            frames = {frame_key: frame}
        required_keys = [extra["key"] for extra in self.extras]
        required_keys += [key for key in self.image_counts if key not in frames]
        entries = flatten_value(observation, required_keys)
        info_entries = flatten_value(info)
        values = entries | {INFO_PREFIX + key: value for key, value in info_entries.items()}
        missing_keys = [key for key in required_keys if key not in values]
        if missing_keys:
            raise InputError(f"the observation lacks {missing_keys}; it has {list(values)}")

        images = self._read_image_entries(values, frames)
        vectors = [read_extra(values[extra["key"]], extra) for extra in self.extras]
        return Observation(
            rgb=images[0],
            extras=np.concatenate([np.zeros(0), *vectors]).astype(np.float32),
            fields=select_prompt_fields(entries | info_entries),
            additional_images=images[1:],
        )

    def _read_image_entries(self, values: Mapping[str, Any], frames: Mapping[str, Any]) -> list[np.ndarray]:
        """Return the images of all image entries, from `frames` if it has the key, and else from `values`."""
        images = []
        for entry in self.image_entries:
            key = entry["key"]
            if key not in frames:
                images += read_images(values[key], entry)
            elif entry["count"] == 1 and np.asarray(frames[key]).dtype == np.uint8:
                # A decoded video is RGB from 0 to 255, regardless of the observation space.
                images += read_images(frames[key], _describe_frame(key))
            else:
                images += read_images(frames[key], entry)
        return images

    def from_env_actions(self, actions: Any, clip: bool = False) -> np.ndarray:
        """Convert a sequence of the environment's actions to [steps, dimensions] int64 or float32 actions.

        An action outside the space is rejected. With `clip`, that of a Box is clipped to its bounds instead.
        """
        actions = np.asarray(actions)
        require(
            actions.ndim and actions.dtype.kind in "iuf" and actions.size == len(actions) * self.action_size,
            f"each action must be {self.action_size} {'numbers' if self.is_continuous else 'integers'}; "
            f"got {actions.dtype} of shape {actions.shape}",
        )
        flat_actions = actions.reshape(len(actions), self.action_size)
        if self.is_continuous:
            return self.box_actions.from_env_actions(flat_actions, clip)
        indices = flat_actions - self.action_starts
        is_valid = ((indices >= 0) & (indices < self.action_counts) & (indices % 1 == 0)).all(axis=1)
        require(is_valid.all(), f"the action {actions[~is_valid][:1].tolist()} is outside the action space")
        return indices.astype(np.int64)

    def to_env_action(self, action: Sequence[float]) -> Any:
        """Convert a flat action to an element of the action space. That of a Box is clipped to its bounds."""
        if self.is_continuous:
            return self.box_actions.to_env_action(action).reshape(self.action_shape)
        env_action = np.add(action, self.action_starts).reshape(self.action_shape)
        return env_action if self.action_shape else int(env_action)

    def split_chunk(self, chunk: Sequence[float]) -> list[list[float]]:
        """Return the consecutive actions of a flat `chunk`. Those of a Box are clipped to its bounds."""
        actions = np.reshape(chunk, (-1, self.action_size))
        return (self.box_actions.clip_actions(actions) if self.is_continuous else actions).tolist()


def _describe_action_space(action_space: spaces.Space) -> dict[str, Any]:
    """Return the fields of an `EnvSpec` that depend on the type of `action_space`, or reject the space."""
    if isinstance(action_space, spaces.Box):
        return {"action_counts": [], "action_starts": [], "action_box": describe_box(action_space)}
    if not isinstance(action_space, CATEGORICAL_SPACES):
        raise InputError(
            f"the action space {action_space} is not supported: "
            "pr2l needs Discrete, MultiDiscrete or Box actions"
        )
    counts, starts = get_categories(action_space)
    require(
        sum(counts) <= MAX_ACTIONS,
        f"the action space may have {MAX_ACTIONS:,} actions at most; got {sum(counts):,}",
    )
    return {"action_counts": counts, "action_starts": starts}


def _describe_frame(key: str) -> dict[str, Any]:
    """Return the description of an entry that holds one image with default bounds."""
    return {"key": key, "count": 1, "layout": "image"}


def _select_images(
    entries: dict[str, spaces.Space],
    image_key: str | Sequence[str] | None,
    image_layout: str | Mapping[str, str] | None,
    stack_size: int | None,
) -> list[dict[str, Any]]:
    """Return the descriptions of the image entries. By default these are all images, with `rgb` first."""
    if image_key is None:
        keys = [key for key, space in entries.items() if is_image(space, stack_size)] or [RENDER_KEY]
        keys.sort(key=lambda key: key != "rgb")
    elif isinstance(image_key, str):
        keys = [image_key]
    else:
        keys = list(dict.fromkeys(image_key))
    valid_keys = [key for key, space in entries.items() if is_spatial(space, stack_size)]
    valid_keys.append(RENDER_KEY)
    require(keys, f"env.image_key is empty; choose from {valid_keys}")
    for key in keys:
        require(key in valid_keys, f"env.image_key {key!r} is not an image; choose from {valid_keys}")
    layouts = image_layout if isinstance(image_layout, Mapping) else dict.fromkeys(keys, image_layout)
    unknown_keys = [key for key in layouts if key not in keys]
    require(not unknown_keys, f"env.image_layout names {unknown_keys}, but the image entries are {keys}")
    return [
        _describe_frame(key)
        if key == RENDER_KEY
        else describe_images(key, entries[key], layouts.get(key), stack_size)
        for key in keys
    ]


def _is_default_extra(key: str, space: spaces.Space, stack_size: int | None) -> bool:
    # An observation that is one array is either the image, or the state that the rendered image shows.
    return key != ROOT_KEY and isinstance(space, NUMERIC_SPACES) and not is_spatial(space, stack_size)


def _select_extras(
    entries: dict[str, spaces.Space],
    extras: Sequence[str],
    info_extras: Sequence[str],
    angles: Sequence[str],
    scales: Mapping[str, float],
) -> list[dict[str, Any]]:
    """Return the descriptions of the extras, with their `angle` and `scale` options."""
    descriptions = [describe_extra(key, entries) for key in dict.fromkeys(extras)]
    descriptions += [{"key": INFO_PREFIX + key, "size": 1} for key in dict.fromkeys(info_extras)]
    vectors = {extra["key"]: extra for extra in descriptions if "size" in extra}
    for key in angles:
        require(key in vectors, f"env.angles names {key!r}; the non-categorical extras are {list(vectors)}")
        vectors[key]["angle"] = True
    for key, scale in scales.items():
        require(key in vectors, f"env.scales names {key!r}; the non-categorical extras are {list(vectors)}")
        vectors[key]["scale"] = scale
    return descriptions


def _list_ignored_entries(
    entries: dict[str, spaces.Space],
    images: list[dict[str, Any]],
    extras: Sequence[str],
    stack_size: int | None,
) -> dict[str, str]:
    """Return the reason why each entry that is neither an image nor an extra is ignored."""
    descriptions = {description["key"]: description for description in images}
    ignored = {}
    for key, space in entries.items():
        if key in extras:
            continue
        if key in descriptions and key != RENDER_KEY:
            if has_alpha(space, descriptions[key]):
                ignored[f"the fourth channel of {key}"] = "env.image_layout is image"
        elif is_spatial(space, stack_size):
            ignored[key] = "not in env.image_key or env.extras"
        elif isinstance(space, NUMERIC_SPACES):
            ignored[key] = "not in env.extras"
        else:
            ignored[key] = f"a {type(space).__name__} is not numeric; a prompt can use text as {{{key}}}"
    return ignored
