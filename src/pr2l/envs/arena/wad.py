"""Serializes the arena's maps as a Doom WAD file. The maps are text, so no map compiler is needed."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pr2l.envs.arena.actors import DECORATE_SOURCE

_ROOM_HALF_WIDTH = 384
# The magic bytes, the number of lumps, and the offset of the directory.
_HEADER = struct.Struct("<4sii")
# A lump's offset, size and name.
_DIRECTORY_ENTRY = struct.Struct("<ii8s")


@dataclass(frozen=True)
class SpawnPoint:
    """An actor's initial pose, in polar coordinates around the center of the room."""

    editor_number: int  # the actor's class; see `actors`
    bearing: float = 0  # degrees, counterclockwise
    distance: float = 0  # map units
    facing: int = 0  # degrees, counterclockwise


def _format_map(spawn_points: Sequence[SpawnPoint]) -> str:
    """Return a square room with the given actors, in the UDMF text format."""
    blocks = ['namespace = "zdoom";']
    for index, (x, y) in enumerate([(-1, -1), (-1, 1), (1, 1), (1, -1)]):
        blocks += [
            f"vertex {{ x = {x * _ROOM_HALF_WIDTH}.0; y = {y * _ROOM_HALF_WIDTH}.0; }}",
            f"linedef {{ v1 = {index}; v2 = {(index + 1) % 4}; sidefront = {index}; blocking = true; }}",
            'sidedef { sector = 0; texturemiddle = "STONE2"; }',
        ]
    blocks.append(
        "sector { heightfloor = 0; heightceiling = 128; lightlevel = 224; "
        'texturefloor = "FLOOR0_1"; textureceiling = "FLAT1"; }'
    )
    skill_flags = " ".join(f"skill{level} = true;" for level in range(1, 6))
    for spawn in spawn_points:
        x_position = spawn.distance * math.cos(math.radians(spawn.bearing))
        y_position = spawn.distance * math.sin(math.radians(spawn.bearing))
        blocks.append(
            f"thing {{ x = {x_position:.2f}; y = {y_position:.2f}; angle = {spawn.facing}; "
            f"type = {spawn.editor_number}; single = true; {skill_flags} }}"
        )
    return "\n".join(blocks)


def build_wad(maps: Mapping[str, Sequence[SpawnPoint]]) -> bytes:
    """Return a WAD file with the actor classes and `maps`, which gives the spawn points for each map name."""
    lumps = [("DECORATE", DECORATE_SOURCE.encode())]
    for map_name, spawn_points in maps.items():
        lumps += [(map_name, b""), ("TEXTMAP", _format_map(spawn_points).encode()), ("ENDMAP", b"")]
    directory = []
    offset = _HEADER.size
    for name, data in lumps:
        directory.append(_DIRECTORY_ENTRY.pack(offset, len(data), name.encode()))
        offset += len(data)
    header = _HEADER.pack(b"PWAD", len(lumps), offset)
    return b"".join([header, *(data for _, data in lumps), *directory])
