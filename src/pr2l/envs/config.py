"""The `env` section of a config."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from pr2l.config.arguments import Arguments
from pr2l.config.migrations import is_added_default
from pr2l.config.settings import to_stored_json
from pr2l.envs.images import ImageLayout
from pr2l.envs.spec import INFO_PREFIX, EnvSpec
from pr2l.envs.splits import SPLITS
from pr2l.errors import require, require_between
from pr2l.runtime.seeding import Split

MAX_ENVS = 1024
# Settings that may differ between runs with the same episodes, for example to recover from a simulator
# failure. The `split_kwargs` of the split in question are merged into `kwargs`.
_OPERATIONAL_SETTINGS = {"python", "arrays", "split_kwargs", "start_timeout", "step_timeout", "max_restarts"}


@dataclass
class EnvConfig:
    """Selects a Gymnasium environment, and configures how its observations and `info` are read.

    Args:
        id: A registered Gymnasium id, or `module:id` to first import the module that registers it.
        factory: `package.module:name` of a function or class that creates the environment, instead of `id`.
        kwargs: Keyword arguments for the environment's constructor.
        split_kwargs: Additional keyword arguments for one split, under `train`, `validation` or `test`.
        python: Path of the Python interpreter that runs the worker processes. By default, the trainer's.
        image_key: The key of the observation entry that holds the images, or `render` for the result of
            `render()`, or a list of those. By default every image entry, or `render` if there is none.
        extras: The keys of the non-visual observation entries that the policy receives. By default every
            numeric entry of a Dict or Tuple space that is not shaped like an image.
        info_extras: The keys of numbers in `info` that the policy also receives, such as a ground-truth
            label. `scales` and `angles` refer to them as `info.KEY`.
        scales: A factor by key for each extra whose magnitude is far from 1, such as `{position: 0.01}`.
        angles: The keys of the extras that are angles, in radians after scaling. The policy receives their
            cosine and sine.
        arrays: The keys of observation entries, such as depth, that a custom actor receives unchanged. This
            does not pass them to a policy.
        success_key: The key of the `info` entry that reports success. By default `success` or `is_success`.
        success_above: A threshold for an environment that does not report success: an episode succeeds if its
            return is above this value.
        goal_key: The key of the `info` or observation entry by whose value evaluation results are grouped.
        measures: The keys of numbers in an episode's last `info` to report in addition to success and return.
        max_episode_steps: The number of steps after which an episode is truncated. It replaces the limit that
            is registered for `id`.
        start_timeout: Timeout in seconds for starting a worker and for each reset.
        step_timeout: Timeout in seconds for one environment step. A worker that exceeds it is restarted.
        max_restarts: The maximum number of times that one worker is restarted without finishing an episode.
        image_layout: What the channels of an ambiguous image entry hold: one `image`, a `gray_stack` of
            frames, or a `color_stack` of RGB frames. A mapping gives the layout of each entry by its key.
        success_rule: With `any_step`, an episode succeeds if any of its steps reports success. With
            `last_step`, the last step whose `info` has a success value decides.
        wrappers: Gymnasium wrappers to apply in the worker, innermost first. Each has a `class_path` and
            optional `init_args`.
    """

    id: str | None = None
    factory: str | None = None
    kwargs: Arguments = field(default_factory=dict)
    split_kwargs: dict[str, Arguments] = field(default_factory=dict)
    python: str | None = None
    image_key: str | list[str] | None = None
    extras: list[str] | None = None
    info_extras: list[str] = field(default_factory=list)
    scales: dict[str, float] = field(default_factory=dict)
    angles: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    success_key: str | None = None
    success_above: float | None = None
    goal_key: str = "goal"
    measures: list[str] = field(default_factory=list)
    max_episode_steps: int | None = None
    start_timeout: float = 600
    step_timeout: float = 120
    max_restarts: int = 5
    image_layout: ImageLayout | dict[str, ImageLayout] | None = None
    success_rule: Literal["any_step", "last_step"] = "any_step"
    wrappers: list[Arguments] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(
            not (self.id and self.factory),
            f"env has both an id ({self.id}) and a factory ({self.factory}): set one of them to null",
        )
        unknown_splits = sorted(self.split_kwargs.keys() - set(SPLITS))
        require(
            not unknown_splits,
            f"env.split_kwargs has {unknown_splits}; the splits are train, validation and test",
        )
        require(
            self.success_above is None or not self.success_key,
            "set env.success_key or env.success_above, but not both",
        )
        for index, wrapper in enumerate(self.wrappers):
            require(
                isinstance(wrapper.get("class_path"), str)
                and isinstance(wrapper.get("init_args", {}), dict)
                and wrapper.keys() <= {"class_path", "init_args"},
                f"env.wrappers[{index}] must be {{class_path: MODULE.CLASS, init_args: {{NAME: VALUE}}}}",
            )
        require_between(0.1, 86_400, start_timeout=self.start_timeout, step_timeout=self.step_timeout)
        require_between(0, 1_000_000, max_restarts=self.max_restarts)
        require_between(1, 10**9, max_episode_steps=self.max_episode_steps)

    @property
    def name(self) -> str:
        """The `factory` or the `id`, or an empty string if neither is set."""
        return self.factory or self.id or ""

    @property
    def wrapper_modules(self) -> list[str]:
        """The name of the module that defines each wrapper."""
        return [wrapper["class_path"].replace(":", ".").rpartition(".")[0] for wrapper in self.wrappers]

    def with_split_kwargs(self, split: Split, kwargs: dict[str, Any]) -> "EnvConfig":
        """Return a copy in which `kwargs` are merged into the `split_kwargs` of `split`."""
        merged_kwargs = self.split_kwargs.get(split, {}) | kwargs
        return replace(self, split_kwargs=self.split_kwargs | {split: merged_kwargs})

    def adapt_to_spec(self, stored_spec: EnvSpec) -> "EnvConfig":
        """Return settings that read observations as a checkpoint or store of format version 1 did.

        That version's defaults selected fewer entries, and read each image entry as a single image.
        If `stored_spec` has a later version, the settings are returned unchanged.
        """
        if stored_spec.images is not None:
            return self
        extras = [extra["key"] for extra in stored_spec.extras if not extra["key"].startswith(INFO_PREFIX)]
        return replace(
            self,
            image_key=self.image_key or stored_spec.image_key,
            image_layout=self.image_layout or "image",
            extras=extras if self.extras is None else self.extras,
        )

    def get_episode_settings(self, split: Split) -> dict[str, Any]:
        """Return the settings that determine the episodes of `split`, in their stored form."""
        # A setting that version 1 of the stored formats lacks is included only with a non-default value.
        added_defaults = {
            name for name, value in vars(self).items() if is_added_default(f"model.env.{name}", value)
        }
        excluded_names = _OPERATIONAL_SETTINGS | added_defaults
        settings = {
            name: value
            for name, value in self.get_split_settings(split).items()
            if name not in excluded_names
        }
        settings["kwargs"].pop("gpu_device_id", None)
        return to_stored_json(settings)

    def get_split_settings(self, split: Split) -> dict[str, Any]:
        """Return all settings as a dict, with the `split_kwargs` of `split` merged into `kwargs`."""
        return asdict(self) | {"kwargs": self.kwargs | self.split_kwargs.get(split, {})}
