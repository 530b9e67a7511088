"""ALFRED's tasks in AI2-THOR 2.1.0, driven with the same commands as ALFRED's evaluation code."""

from __future__ import annotations

import math
import os
import queue
import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pr2l.envs.alfred import goals
from pr2l.envs.alfred.files import extract_true_plan, find_trajectory_files, open_json
from pr2l.envs.alfred.household import (
    GRID_SIZE,
    INTERACTION_DISTANCE,
    PITCH_STEP,
    Action,
    Household,
    Task,
    View,
)
from pr2l.envs.alfred.vocabulary import CLASS_INDICES, KNIVES, parse_class_name
from pr2l.envs.splits import require_split
from pr2l.errors import InputError, SimulatorError, require

_ALFRED_SPLITS = {"train": "train", "validation": "valid_seen", "test": "valid_unseen"}
_IMAGE_SIZE = 300
_INITIALIZE_ARGUMENTS = {
    "gridSize": GRID_SIZE,
    "cameraY": 0.75,
    "visibility_distance": INTERACTION_DISTANCE,
    "makeAgentsVisible": False,
    "renderImage": True,
    "renderDepthImage": True,
    "renderClassImage": True,
    "renderObjectImage": True,
}
_INTERACTION_ARGUMENTS: dict[Action, dict[str, Any]] = {
    Action.OpenObject: {"moveMagnitude": 1.0},
    Action.CloseObject: {"forceAction": True},
}
_AFFORDANCES = ("pickupable", "receptacle", "openable", "toggleable", "sliceable")
# The height of the agent's origin above the floor. In some scenes the floor is not at y = 0.
_AGENT_ORIGIN_HEIGHT = 0.901
# The dot product with these packs an RGB color into one integer.
_CHANNEL_MULTIPLIERS = np.array([1 << 16, 1 << 8, 1])


def _parse_goal(trajectory: dict[str, Any]) -> goals.Goal:
    parameters = trajectory["pddl_params"]
    task_type = goals.TASK_TYPES[trajectory["task_type"]]
    return goals.Goal(
        task_type=task_type,
        object=parameters["object_target"],
        destination=parameters["toggle_target" if task_type == goals.EXAMINE else "parent_target"],
        container=parameters["mrecep_target"],
        is_sliced=bool(parameters["object_sliced"]),
    )


def _get_position(object_metadata: dict[str, Any]) -> list[float]:
    return [object_metadata["position"][axis] for axis in "xyz"]


class _EventQueue(queue.Queue):
    """A queue of Unity's events that raises after Unity has exited. The client would poll its own forever."""

    def __init__(self, run_unity: Callable[..., None]) -> None:
        super().__init__(maxsize=1)
        self._run_unity = run_unity
        self._exit_message: str | None = None

    def monitor_unity(self, *arguments: Any) -> None:
        """Run Unity until it exits, and record its status. This replaces the client's thread function."""
        try:
            self._run_unity(*arguments)
            self._exit_message = "Unity exited with status 0"
        except Exception as error:  # The client raises a plain Exception that has the status.
            self._exit_message = f"Unity exited: {error}"

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if self._exit_message and self.empty():
            raise SimulatorError(self._exit_message)
        return super().get(block, timeout)


def _start_controller(executable: str | None) -> Any:
    try:
        import ai2thor
        from ai2thor.controller import Controller
    except ImportError as error:
        raise InputError(
            f"{error}: run scripts/setup_alfred.sh, and set env.python to the interpreter that it installs"
        ) from error
    require(ai2thor.__version__ == "2.1.0", f"ALFRED needs ai2thor 2.1.0, got {ai2thor.__version__}")
    controller = Controller(quality="MediumCloseFitShadows")
    controller.request_queue = _EventQueue(controller._start_unity_thread)
    controller._start_unity_thread = controller.request_queue.monitor_unity
    if executable:
        controller.local_executable_path = str(Path(executable).expanduser().absolute())
        require(
            os.access(controller.local_executable_path, os.X_OK),
            f"executable {executable} is missing or is not executable",
        )
    try:
        controller.start(player_screen_width=_IMAGE_SIZE, player_screen_height=_IMAGE_SIZE)
    except AssertionError as error:
        raise InputError(f"AI2-THOR needs an X server: {error}") from error
    return controller


class AlfredThor(Household):
    """One episode per ALFRED annotation. Their order is a fixed shuffle, so any prefix is a random sample.

    Args:
        root: A clone of ALFRED, or a directory that contains its splits.
        split: `train`, `validation` or `test`, which read ALFRED's `train`, `valid_seen` and `valid_unseen`.
        alfred_split: An ALFRED split to read instead of the one that `split` selects.
        executable: The path of a Unity build. By default the ai2thor client downloads one.
        first_task: An offset that is added to each seed.
        max_steps: The number of steps after which an episode is truncated.
        max_failures: The number of failed actions at which an episode terminates.
        render_mode: `rgb_array` makes `render` return the current frame.
    """

    def __init__(
        self,
        root: str = "data/alfred",
        split: str = "train",
        alfred_split: str | None = None,
        executable: str | None = None,
        first_task: int = 0,
        max_steps: int = 1000,
        max_failures: int = 10,
        render_mode: str | None = None,
    ) -> None:
        require_split(split)
        super().__init__(_IMAGE_SIZE, first_task, max_steps, max_failures, render_mode)
        # Each episode's scene name, trajectory file and annotation index.
        self._episodes: list[tuple[str, Path, int]] = []
        for path in find_trajectory_files(root, alfred_split or _ALFRED_SPLITS[split]):
            with open_json(path) as trajectory:
                for annotation_index in range(len(trajectory["turk_annotations"]["anns"])):
                    self._episodes.append((trajectory["scene"]["floor_plan"], path, annotation_index))
        random.Random(0).shuffle(self._episodes)
        self.episode_scenes = [scene_name for scene_name, _, _ in self._episodes]
        self._controller = _start_controller(executable)

    @property
    def _event_metadata(self) -> dict[str, Any]:
        return self._controller.last_event.metadata

    @property
    def _held_object_id(self) -> str | None:
        inventory = self._event_metadata["inventoryObjects"]
        return inventory[0]["objectId"] if inventory else None

    def _send_command(self, action: str, **arguments: Any) -> bool:
        """Send one command to Unity, and return whether it succeeded."""
        event = self._controller.step({"action": action, **arguments})
        return bool(event.metadata["lastActionSuccess"])

    def begin(self, seed: int) -> Task:
        scene_name, path, annotation_index = self._episodes[seed % len(self._episodes)]
        with open_json(path) as trajectory:
            scene = trajectory["scene"]
            goal = _parse_goal(trajectory)
            plan = extract_true_plan(trajectory)
            sentences = trajectory["turk_annotations"]["anns"][annotation_index]["high_descs"]
        self._restore_scene(scene_name, scene)
        metadata = self._event_metadata
        floor_y = metadata["agent"]["position"]["y"] - _AGENT_ORIGIN_HEIGHT
        return Task(
            name=f"{scene_name}/{path.parent.name}/{annotation_index}",
            goal=goal,
            instructions=" ".join(sentences),
            plan=plan,
            pitch=round(math.remainder(metadata["agent"]["cameraHorizon"], 360)),
            camera_height=metadata["cameraPosition"]["y"] - floor_y,
            field_of_view=metadata["fov"],
        )

    def _restore_scene(self, scene_name: str, scene: dict[str, Any]) -> None:
        """Load a scene, and apply the initial state in a trajectory's `scene` entry."""
        self._controller.reset(scene_name)
        self._send_command("Initialize", **_INITIALIZE_ARGUMENTS)
        if scene["object_toggles"]:
            self._send_command("SetObjectToggles", objectToggles=scene["object_toggles"])
        if scene["dirty_and_empty"]:
            self._send_command("SetStateOfAllObjects", StateChange="CanBeDirty", forceAction=True)
            self._send_command("SetStateOfAllObjects", StateChange="CanBeFilled", forceAction=False)
        self._send_command("SetObjectPoses", objectPoses=scene["object_poses"])
        self._send_command(**scene["init_action"])

    def move(self, action: Action) -> bool:
        if action not in (Action.LookUp, Action.LookDown):
            return self._send_command(action.name, forceAction=True)
        # The engine's LookUp and LookDown tilt by 30 degrees, but ALFRED's by 15.
        agent = self._event_metadata["agent"]
        pitch_change = PITCH_STEP if action == Action.LookDown else -PITCH_STEP
        rotation = round(agent["rotation"]["y"], 4)
        horizon = round(agent["cameraHorizon"] + pitch_change, 3)
        return self._send_command("TeleportFull", **agent["position"], rotation=rotation, horizon=horizon)

    def interact(self, action: Action, object_id: str) -> bool:
        held_id = self._held_object_id
        if action == Action.PutObject:
            if held_id is None:
                return False
            return self._send_command(
                action.name,
                objectId=held_id,
                receptacleObjectId=object_id,
                forceAction=True,
                placeStationary=True,
            )
        if action == Action.SliceObject and parse_class_name(held_id or "") not in KNIVES:
            return False
        if not self._send_command(action.name, objectId=object_id, **_INTERACTION_ARGUMENTS.get(action, {})):
            return False
        if action == Action.ToggleObjectOn and parse_class_name(object_id) == "Faucet":
            self._clean_basin_contents(object_id)
        return True

    def _clean_basin_contents(self, faucet_id: str) -> None:
        """Clean every object in the basin, as ALFRED does, and not only those that the water touches."""
        self._send_command("Pass")
        event = self._controller.last_event
        basin_id = self.basin_of(faucet_id)
        if not basin_id:
            return
        for object_id in self.objects()[basin_id].contents:
            metadata = event.get_object(object_id)
            if metadata["dirtyable"] and metadata["isDirty"]:
                self._send_command("CleanObject", objectId=object_id)

    def basin_of(self, faucet_id: str) -> str | None:
        event = self._controller.last_event
        basins = [basin for basin in event.objects_by_type("SinkBasin") if basin["visible"]]
        if not basins:
            return None
        faucet_position = _get_position(event.get_object(faucet_id))
        nearest_basin = min(basins, key=lambda basin: math.dist(_get_position(basin), faucet_position))
        return nearest_basin["objectId"]

    def look(self) -> View:
        event = self._controller.last_event
        packed_frame = event.instance_segmentation_frame @ _CHANNEL_MULTIPLIERS
        packed_colors, instances = np.unique(packed_frame, return_inverse=True)
        colors = [tuple(packed // _CHANNEL_MULTIPLIERS % 256) for packed in packed_colors]
        object_ids = [event.color_to_object_id.get(color, "") for color in colors]
        interactable_ids = {
            metadata["objectId"]
            for metadata in self._event_metadata["objects"]
            if any(metadata[affordance] for affordance in _AFFORDANCES)
        }
        interactable_ids.discard(self._held_object_id)
        return View(
            rgb=np.array(event.frame[..., :3]),
            depth=event.depth_frame / 1000,  # from millimeters
            instances=instances.reshape(_IMAGE_SIZE, _IMAGE_SIZE),
            classes=[CLASS_INDICES.get(parse_class_name(object_id), 0) for object_id in object_ids],
            ids=[object_id if object_id in interactable_ids else None for object_id in object_ids],
        )

    def objects(self) -> dict[str, goals.ObjectState]:
        return {
            metadata["objectId"]: goals.ObjectState(
                contents=metadata["receptacleObjectIds"] or (),
                is_portable=metadata["pickupable"],
                is_held=metadata["objectId"] == self._held_object_id,
                is_lit_in_view=metadata["toggleable"] and metadata["isToggled"] and metadata["visible"],
            )
            for metadata in self._event_metadata["objects"]
        }

    def close(self) -> None:
        controller = self._controller
        self._controller = None
        if controller:
            # `stop` raises if the queue still has a command that an exited Unity never fetched.
            with suppress(queue.Empty):
                controller.response_queue.get_nowait()
            controller.stop()
