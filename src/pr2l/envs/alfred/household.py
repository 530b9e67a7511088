"""The base class of household environments, with ALFRED's actions, masks, limits and metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from pr2l.envs.alfred import goals
from pr2l.envs.alfred.vocabulary import CLASSES
from pr2l.envs.splits import seed_episode
from pr2l.errors import require, require_between

GRID_SIZE = 0.25  # meters per MoveAhead
INTERACTION_DISTANCE = 1.5  # meters
PITCH_STEP = 15  # degrees per LookUp or LookDown
PITCHES = range(-30, 61, PITCH_STEP)  # degrees below the horizon
MAX_DEPTH = 20.0  # meters


class Action(IntEnum):
    """ALFRED's actions. The member names are AI2-THOR's command names."""

    Stop = 0
    MoveAhead = 1
    RotateLeft = 2
    RotateRight = 3
    LookUp = 4
    LookDown = 5
    PickupObject = 6
    PutObject = 7
    OpenObject = 8
    CloseObject = 9
    ToggleObjectOn = 10
    ToggleObjectOff = 11
    SliceObject = 12

    @property
    def needs_mask(self) -> bool:
        return self >= Action.PickupObject


class Task(NamedTuple):
    """The description of one episode."""

    name: str
    goal: goals.Goal
    instructions: str
    plan: Sequence[tuple[str, str]]  # the action and object type of each subgoal
    pitch: int  # the camera's initial pitch, in degrees below the horizon
    camera_height: float  # meters above the floor
    field_of_view: float  # degrees


class View(NamedTuple):
    """A rendered frame, with its depth and instance segmentation."""

    rgb: np.ndarray
    depth: np.ndarray  # meters along the camera's axis
    instances: np.ndarray  # for each pixel, an index into `classes` and `ids`
    classes: Sequence[int]  # each instance's index into `CLASSES`
    ids: Sequence[str | None]  # each instance's object id, or None if it cannot be interacted with


# For each task type, the action that cleans, heats or cools objects, and the type of its target.
_TREATMENTS = {
    goals.CLEAN: (Action.ToggleObjectOn, "Faucet"),
    goals.HEAT: (Action.ToggleObjectOn, "Microwave"),
    goals.COOL: (Action.CloseObject, "Fridge"),
}


def find_masked_object(view: View, mask: np.ndarray) -> str | None:
    """Return the id of the interactable object with the highest intersection over union with `mask`."""
    areas = np.bincount(view.instances.ravel(), minlength=len(view.ids))
    intersections = np.bincount(view.instances[mask], minlength=len(view.ids))
    unions = areas + mask.sum() - intersections
    is_interactable = [object_id is not None for object_id in view.ids]
    ious = np.where(is_interactable, intersections / np.maximum(unions, 1), 0)
    return view.ids[int(ious.argmax())] if ious.any() else None


class Household(gymnasium.Env[dict[str, Any], Any]):
    """ALFRED's rules. A subclass implements `begin`, `move`, `interact`, `look`, `objects` and `basin_of`.

    An interaction applies to the object under the mask that was passed to `aim` since the last step, or else
    to the object at the center of the frame. The goal conditions are evaluated when the episode ends.

    Args:
        size: The side length of the square frames, in pixels.
        first_task: An offset that is added to each seed.
        max_steps: The number of steps after which an episode is truncated.
        max_failures: The number of failed actions at which an episode terminates.
        render_mode: `rgb_array` makes `render` return the current frame.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012 (Gymnasium's convention)
    stop_action = int(Action.Stop)

    def __init__(
        self, size: int, first_task: int, max_steps: int, max_failures: int, render_mode: str | None
    ) -> None:
        require_between(0, 2**31, first_task=first_task)
        require_between(1, 100_000, max_steps=max_steps, max_failures=max_failures)
        self.render_mode = render_mode
        self._frame_size = (size, size)
        self._first_task = first_task
        self._max_steps = max_steps
        self._max_failures = max_failures
        self.action_space = spaces.Discrete(len(Action))
        self.observation_space = spaces.Dict(
            rgb=spaces.Box(0, 255, (size, size, 3), np.uint8),
            depth=spaces.Box(0, MAX_DEPTH, self._frame_size, np.float32),
            classes=spaces.Box(0, len(CLASSES) - 1, self._frame_size, np.int16),
            instances=spaces.Box(0, 2**15 - 1, self._frame_size, np.int16),
            failed=spaces.Discrete(2),
        )

    def begin(self, seed: int) -> Task:
        """Set up the scene for `seed`, and return its task."""
        raise NotImplementedError

    def move(self, action: Action) -> bool:
        """Walk, turn or tilt the camera, and return whether the action succeeded."""
        raise NotImplementedError

    def interact(self, action: Action, object_id: str) -> bool:
        """Apply `action` to the object `object_id`, and return whether it succeeded."""
        raise NotImplementedError

    def look(self) -> View:
        """Render the current view."""
        raise NotImplementedError

    def objects(self) -> Mapping[str, goals.ObjectState]:
        """Return the state of each object, by its id."""
        raise NotImplementedError

    def basin_of(self, faucet_id: str) -> str | None:
        """Return the id of the sink basin under the faucet `faucet_id`, or None if there is none."""
        raise NotImplementedError

    def aim(self, mask: np.ndarray) -> None:
        """Set the [height, width] mask that selects the object of the next action."""
        require(
            np.shape(mask) == self._frame_size,
            f"mask must have shape {self._frame_size}, got {np.shape(mask)}",
        )
        self._mask = np.asarray(mask, bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        seed = seed_episode(self, seed)
        self.task = self.begin(self._first_task + seed)
        self._treated_ids: set[str] = set()
        self._step_count = 0
        self._failure_count = 0
        self._update_view()
        info = {
            "goal": self.task.goal.task_type,
            "scene": self.task.name,
            "instructions": self.task.instructions,
            "true_plan": "\n".join(" ".join(subgoal) for subgoal in self.task.plan),
            "first_pitch": self.task.pitch,
            "camera_height": self.task.camera_height,
            "field_of_view": self.task.field_of_view,
        }
        return self._get_observation(failed=False), info

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"action must be in {self.action_space}, got {action!r}")
        failed = not self._apply_action(Action(action))
        self._step_count += 1
        self._failure_count += failed
        self._update_view()
        observation = self._get_observation(failed)
        terminated = bool(action == Action.Stop) or self._failure_count >= self._max_failures
        truncated = not terminated and self._step_count >= self._max_steps
        if not (terminated or truncated):
            return observation, 0.0, False, False, {}
        conditions = goals.evaluate_conditions(self.task.goal, self.objects(), self._treated_ids)
        info = {
            "success": all(conditions),
            "conditions_met": sum(conditions),
            "conditions": len(conditions),
            "failed_actions": self._failure_count,
        }
        return observation, float(all(conditions)), terminated, truncated, info

    def render(self) -> Any:
        return self.view.rgb if self.render_mode else None

    def _apply_action(self, action: Action) -> bool:
        """Apply `action`, and return whether it succeeded."""
        if action == Action.Stop:
            return True
        if not action.needs_mask:
            return self.move(action)
        object_id = find_masked_object(self.view, self._mask)
        if object_id is None or not self.interact(action, object_id):
            return False
        self._record_treatment(action, object_id)
        return True

    def _record_treatment(self, action: Action, object_id: str) -> None:
        """Record the objects that a successful interaction cleaned, heated or cooled for the task."""
        treatment_action, appliance_type = _TREATMENTS.get(self.task.goal.task_type, (None, ""))
        if action != treatment_action or not object_id.startswith(appliance_type):
            return
        receptacle_id = self.basin_of(object_id) if appliance_type == "Faucet" else object_id
        if receptacle_id:
            self._treated_ids.update(self.objects()[receptacle_id].contents)

    def _update_view(self) -> None:
        """Render the new view, and reset the mask to the center pixel."""
        height, width = self._frame_size
        self._mask = np.zeros(self._frame_size, bool)
        self._mask[height // 2, width // 2] = True
        self.view = self.look()

    def _get_observation(self, failed: bool) -> dict[str, Any]:
        return {
            "rgb": self.view.rgb,
            "depth": self.view.depth.clip(0, MAX_DEPTH).astype(np.float32),
            "classes": np.array(self.view.classes, np.int16)[self.view.instances],
            "instances": self.view.instances.astype(np.int16),
            "failed": np.int64(failed),
        }
