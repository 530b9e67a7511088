"""A home's renderable surfaces, with the lighting baked into their vertex colors."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.random import Generator

from pr2l.envs.house.colors import WHITE, sample_color, sample_wood_color
from pr2l.envs.house.furniture import FURNITURE_FACTORIES
from pr2l.envs.house.layout import WALL_THICKNESS, Home, Room, Wall
from pr2l.envs.house.meshes import Mesh, Model, triangulate_grid

CATEGORIES = (*FURNITURE_FACTORIES, "wall", "floor", "ceiling")
_CEILING_HEIGHT = 2.5
_DOOR_HEIGHT = 2.05
_WINDOW_PROBABILITY = 0.35
_TEXTURE_SIZE = 256
_FLOOR_TEXTURES = {"living room": "planks", "bedroom": "carpet", "bathroom": "tiles", "kitchen": "tiles"}
_LIGHT_DIRECTION = np.array([0.45, 0.3, 0.84])


@dataclass(frozen=True)
class Surface:
    """A mesh in world coordinates, with its segmentation category and an optional texture."""

    mesh: Mesh
    category: str
    texture_name: str | None = None

    @property
    def texture_coordinates(self) -> np.ndarray:
        """The [vertex_count, 2] UV coordinates. A texture repeats every 2 m of a floor or a wall."""
        x, y, z = self.mesh.vertices.T / 2
        return np.stack([x, y] if self.category == "floor" else [x + y, z], axis=1)


@cache
def generate_texture(name: str) -> np.ndarray:
    """Return the tileable grayscale texture `planks`, `tiles` or `carpet`, which modulates vertex colors."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices((_TEXTURE_SIZE, _TEXTURE_SIZE))
    if name == "planks":
        # There are 16 rows of 2 planks, and each row is shifted by a random offset.
        plank_rows = rows // 16
        shifted_columns = (columns + rng.integers(_TEXTURE_SIZE, size=16)[plank_rows]) % _TEXTURE_SIZE
        brightness = rng.uniform(0.82, 1, (16, 2))[plank_rows, shifted_columns // 128]
        brightness -= rng.uniform(0, 0.06, (_TEXTURE_SIZE, 1))
        brightness[(rows % 16 == 0) | (shifted_columns % 128 == 0)] *= 0.72
    elif name == "tiles":
        brightness = rng.uniform(0.94, 1, (8, 8))[rows // 32, columns // 32]
        brightness[(rows % 32 == 0) | (columns % 32 == 0)] = 0.7
    else:
        brightness = rng.uniform(0.88, 1, (_TEXTURE_SIZE, _TEXTURE_SIZE))
    return (255 * brightness).astype(np.uint8)


def bake_lighting(mesh: Mesh) -> Mesh:
    """Return `mesh` lit from above and darkened near the floor. Emissive vertices keep their colors."""
    normal_lengths = np.linalg.norm(mesh.normals, axis=1)
    cosines = mesh.normals @ _LIGHT_DIRECTION / np.maximum(normal_lengths, 1e-9)
    brightness = (0.76 + 0.3 * cosines) * np.clip(0.8 + 0.5 * mesh.vertices[:, 2], 0, 1)
    return replace(mesh, colors=mesh.colors * np.where(normal_lengths > 0, brightness, 1)[:, None])


def _create_plane(vertex_grid: np.ndarray, color: np.ndarray, brightness: np.ndarray) -> Mesh:
    """Return a mesh from [row_count, column_count, 3] vertices and the brightness at each."""
    vertices = vertex_grid.reshape(-1, 3)
    colors = brightness.reshape(-1, 1) * color
    return Mesh(vertices, np.zeros_like(vertices), colors, triangulate_grid(*vertex_grid.shape[:2]))


def _create_floor_and_ceiling(home: Home, room: Room, rng: Generator) -> list[Surface]:
    west, south, east, north = room.floor.expand(WALL_THICKNESS / 2)
    x, y = np.meshgrid(np.linspace(west, east, 19), np.linspace(south, north, 19))
    wall_distances = np.minimum.reduce([x - west, east - x, y - south, north - y])
    brightness = 1 - 0.22 * np.exp(-wall_distances / 0.5)
    # The ceiling has a coarser grid, with its columns reversed so that it faces down.
    ceiling_vertices = np.stack([x, y, np.full_like(x, _CEILING_HEIGHT)], axis=-1)[::3, ::-3]
    ceiling = _create_plane(ceiling_vertices, np.array(WHITE), 0.95 * brightness[::3, ::-3])

    for furniture in home.furniture:
        if furniture.room is room:
            shadow = 0.35 * np.exp(-furniture.footprint.compute_distance(x, y) / 0.15)
            brightness = brightness * (1 - shadow)
    texture_name = _FLOOR_TEXTURES[room.room_type]
    if texture_name == "planks":
        color = 1.35 * sample_wood_color(rng)
    else:
        color = sample_color(rng, (0.05, 0.25), (0.55, 0.8))
    floor = _create_plane(np.stack([x, y, np.zeros_like(x)], axis=-1), color, brightness)
    return [Surface(floor, "floor", texture_name), Surface(ceiling, "ceiling")]


def _create_wall_segment(wall: Wall, start: float, end: float, bottom_z: float, color: np.ndarray) -> Mesh:
    """Return the part of `wall` between the offsets `start` and `end`, from `bottom_z` to the ceiling."""
    offsets, z = np.meshgrid(np.linspace(end, start, 9), np.linspace(bottom_z, _CEILING_HEIGHT, 6))
    corner_proximity = np.exp(-np.minimum(offsets, wall.length - offsets) / 0.4)
    wall_brightness = 0.93 + 0.07 * np.sin(wall.yaw + 1)
    brightness = wall_brightness * (1 - 0.16 * corner_proximity) * (1 - 0.07 * (z - 1.5) ** 2)
    vertices = np.stack([offsets, np.zeros_like(z), z], axis=-1)
    return _create_plane(vertices, color, brightness).transform(wall.start, wall.yaw)


def _create_walls(home: Home, room: Room, rng: Generator) -> Surface:
    if room.room_type == "bathroom":
        texture_name = "tiles"
        color = sample_color(rng, (0.15, 0.35), (0.7, 0.85))
    else:
        texture_name = None
        color = sample_color(rng, (0.04, 0.2), (0.82, 0.95))
    segments = []
    for wall in room.walls:
        for start, end in home.find_solid_segments(wall):
            segments.append(_create_wall_segment(wall, start, end, 0, color))
        for start, end in home.find_openings(wall):
            segments.append(_create_wall_segment(wall, start, end, _DOOR_HEIGHT, color))
    return Surface(Mesh.concatenate(segments), "wall", texture_name)


def _create_wall_trim(home: Home, wall: Wall, rng: Generator) -> Mesh:
    """Return the baseboards and door frames of `wall`. A wall without a doorway may get a window."""
    model = Model()
    for start, end in home.find_solid_segments(wall):
        model.add_box((end - start, 0.03, 0.1), ((start + end) / 2, 0, 0.05), WHITE)
    openings = home.find_openings(wall)
    for start, end in openings:
        for x in (start - 0.035, end + 0.035):
            model.add_box((0.09, 0.09, _DOOR_HEIGHT), (x, -0.02, _DOOR_HEIGHT / 2), WHITE)
        lintel_center = ((start + end) / 2, -0.02, _DOOR_HEIGHT + 0.035)
        model.add_box((end - start + 0.16, 0.09, 0.09), lintel_center, WHITE)
    if not openings and rng.random() < _WINDOW_PROBABILITY:
        x = rng.uniform(0.8, wall.length - 0.8)
        model.add_box((1.1, 0.02, 1.0), (x, 0, 1.7), WHITE)
        for x_offset in (-0.26, 0.26):
            for z in (1.47, 1.93):
                model.add_emissive_box((0.46, 0.04, 0.4), (x + x_offset, 0, z), (0.66, 0.83, 1.0))
    return bake_lighting(Mesh.concatenate(model.meshes).transform(wall.start, wall.yaw))


def create_room_surfaces(home: Home, rng: Generator) -> list[Surface]:
    """Return the floors, ceilings and walls of `home`, without its furniture."""
    surfaces = []
    for room in home.rooms:
        surfaces += _create_floor_and_ceiling(home, room, rng)
        surfaces.append(_create_walls(home, room, rng))
        trim = [_create_wall_trim(home, wall, rng) for wall in room.walls]
        surfaces.append(Surface(Mesh.concatenate(trim), "wall"))
    return surfaces


def create_home_surfaces(home: Home, rng: Generator) -> list[Surface]:
    """Return the surfaces of the furniture of `home`, followed by those of its rooms."""
    surfaces = [Surface(bake_lighting(furniture.mesh), furniture.category) for furniture in home.furniture]
    return surfaces + create_room_surfaces(home, rng)
