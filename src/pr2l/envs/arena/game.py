"""A headless ViZDoom engine that keeps all its files in a temporary directory."""

import contextlib
import math
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import vizdoom
from vizdoom import Button, GameVariable

from pr2l.envs.arena.actors import MELEE_RANGE, UNITS_PER_BLOCK
from pr2l.envs.arena.wad import SpawnPoint, build_wad
from pr2l.envs.mobs import FRAME_SHAPE, Action, Detection

# A tic is the engine's time step, 1/35 s.
_TICS_TO_RAISE_WEAPON = 20
_TICS_TO_FIRE = 6
_TICS_PER_STEP = 4
_WALKING_SPEED = 25
# The engine stores angles as whole numbers of units, and rounds a requested turn down.
_ANGLE_UNITS_PER_TURN = 65536
_DEGREES_PER_ANGLE_UNIT = 360 / _ANGLE_UNITS_PER_TURN
# An engine action is a list of values in this order. Omitted values are 0.
_BUTTONS = (
    Button.TURN_LEFT_RIGHT_DELTA,
    Button.ATTACK,
    Button.LOOK_UP_DOWN_DELTA,
    Button.MOVE_FORWARD_BACKWARD_DELTA,
    Button.MOVE_LEFT_RIGHT_DELTA,
    Button.JUMP,
)
_VARIABLES = ("POSITION_X", "POSITION_Y", "POSITION_Z", "ANGLE", "PITCH", "HITCOUNT", "KILLCOUNT")


@dataclass(frozen=True)
class GameState:
    """The rendered frame, with the ground truth about the player and the target."""

    frame: np.ndarray
    position: tuple[float, float, float]  # in blocks; the second is the height, as in Minecraft
    pitch: float  # degrees, positive down
    yaw: float  # degrees, positive right
    hit_count: int
    kill_count: int
    detection: Detection | None  # None if the target is not visible
    target_bearing: float  # degrees to the right of the view direction, whether or not the target is visible
    is_target_in_range: bool  # the target is visible straight ahead, and within `MELEE_RANGE`
    is_dead: bool = False


def _locate_target(
    engine_state: Any, x: float, y: float, angle: float
) -> tuple[Detection | None, float, bool]:
    """Return the `detection`, `target_bearing` and `is_target_in_range` for a player with the given pose."""
    target = next((actor for actor in engine_state.objects if actor.name.startswith("Target")), None)
    if target is None:
        return None, 0.0, False
    x_offset = target.position_x - x
    y_offset = target.position_y - y
    bearing = math.remainder(angle - math.degrees(math.atan2(y_offset, x_offset)), 360)
    box = next((label for label in engine_state.labels if label.object_id == target.id and label.width), None)
    if box is None:
        return None, bearing, False
    frame_width = FRAME_SHAPE[1]
    distance = math.hypot(x_offset, y_offset)
    detection = Detection(distance / UNITS_PER_BLOCK, (2 * box.x + box.width) / frame_width - 1)
    is_centered = box.x <= frame_width / 2 <= box.x + box.width
    return detection, bearing, is_centered and distance <= MELEE_RANGE


class Game:
    """One ViZDoom process. The target is the actor whose class name starts with `Target`.

    Args:
        maps: The spawn points for each map name.
        has_sword: Whether the player has a melee weapon instead of the pistol.
    """

    state: GameState

    def __init__(self, maps: Mapping[str, Sequence[SpawnPoint]], has_sword: bool = False) -> None:
        self._has_sword = has_sword
        self._directory = tempfile.TemporaryDirectory(prefix="pr2l-arena-")
        wad_path = Path(self._directory.name, "arena.wad")
        wad_path.write_bytes(build_wad(maps))
        engine = vizdoom.DoomGame()
        engine.set_doom_scenario_path(str(wad_path))
        engine.set_doom_map(next(iter(maps)))
        engine.set_window_visible(False)
        engine.set_screen_resolution(vizdoom.ScreenResolution.RES_256X160)
        engine.set_screen_format(vizdoom.ScreenFormat.RGB24)
        engine.set_render_hud(False)
        engine.set_render_weapon(False)
        engine.set_render_messages(False)
        engine.set_labels_buffer_enabled(True)
        engine.set_objects_info_enabled(True)
        engine.set_available_buttons(list(_BUTTONS))
        engine.set_available_game_variables([getattr(GameVariable, name) for name in _VARIABLES])
        engine.set_episode_start_time(_TICS_TO_RAISE_WEAPON)
        # The engine writes its settings into its initial working directory.
        with contextlib.chdir(self._directory.name):
            engine.init()
        self._engine = engine
        # The engine must stop before its directory is deleted, even if `close` is never called.
        self._close_engine = weakref.finalize(self, engine.close)

    def start_episode(self, map_name: str, seed: int) -> None:
        self._engine.set_doom_map(map_name)
        self._engine.set_seed(seed)
        self._engine.new_episode()
        if self._has_sword:
            for command in ("take Pistol", "take Fist", "give Sword", "use Sword"):
                self._engine.send_game_command(command)
            self._engine.make_action([], _TICS_PER_STEP)
        self._update_state()

    def set_heading(self, degrees: float) -> None:
        """Turn to an absolute heading without drift, so that returning to it gives the same frame."""
        current_units = round(self._engine.get_game_variable(GameVariable.ANGLE) / _DEGREES_PER_ANGLE_UNIT)
        target_units = round(degrees / _DEGREES_PER_ANGLE_UNIT)
        half_turn = _ANGLE_UNITS_PER_TURN // 2
        turn_units = (current_units - target_units + half_turn) % _ANGLE_UNITS_PER_TURN - half_turn
        # The extra half unit compensates for the engine's rounding.
        self._engine.make_action([(turn_units + 0.5 * np.sign(turn_units)) * _DEGREES_PER_ANGLE_UNIT])
        self._update_state()

    def fire_weapon(self) -> bool:
        """Shoot once, and return whether the engine counted a hit."""
        previous_hit_count = self.state.hit_count
        self._engine.make_action([0, 1], _TICS_TO_FIRE)
        self._update_state()
        return self.state.hit_count > previous_hit_count

    def apply_action(self, action: Action) -> None:
        """Turn and attack in the first tic of a step, and move in all its tics."""
        motion = [action.forward * _WALKING_SPEED, action.right * _WALKING_SPEED, action.jump]
        self._engine.set_action([action.yaw, action.attack, -action.pitch, *motion])
        self._engine.advance_action(1, False)
        self._engine.make_action([0, 0, 0, *motion], _TICS_PER_STEP - 1)
        self._update_state()

    def _update_state(self) -> None:
        engine_state = self._engine.get_state()
        if engine_state is None:
            # The engine renders no frame after the player has died.
            self.state = replace(self.state, is_dead=True)
            return
        x, y, z, angle, pitch, hit_count, kill_count = engine_state.game_variables.tolist()
        detection, target_bearing, is_target_in_range = _locate_target(engine_state, x, y, angle)
        self.state = GameState(
            frame=np.array(engine_state.screen_buffer),
            position=(x / UNITS_PER_BLOCK, z / UNITS_PER_BLOCK, -y / UNITS_PER_BLOCK),
            pitch=pitch,
            yaw=-angle,
            hit_count=int(hit_count),
            kill_count=int(kill_count),
            detection=detection,
            target_bearing=target_bearing,
            is_target_in_range=is_target_in_range,
        )

    def close(self) -> None:
        self._close_engine()
        self._directory.cleanup()
