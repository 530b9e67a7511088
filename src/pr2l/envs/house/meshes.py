"""Low-polygon meshes, and models that are composed of them. Lengths are in meters, and z is up."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

Vector = tuple[float, float, float]


@dataclass(frozen=True)
class Mesh:
    """A triangle mesh with vertex colors."""

    vertices: np.ndarray  # [vertex_count, 3]
    normals: np.ndarray  # [vertex_count, 3], of any length; zero for an emissive surface
    colors: np.ndarray  # [vertex_count, 3], from 0 to 1
    triangles: np.ndarray  # [triangle_count, 3] vertex indices, counterclockwise from outside

    @classmethod
    def concatenate(cls, meshes: list["Mesh"]) -> "Mesh":
        offsets = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes[:-1])])
        return cls(
            np.concatenate([mesh.vertices for mesh in meshes]),
            np.concatenate([mesh.normals for mesh in meshes]),
            np.concatenate([mesh.colors for mesh in meshes]),
            np.concatenate([mesh.triangles + offset for mesh, offset in zip(meshes, offsets, strict=True)]),
        )

    def transform(self, translation: ArrayLike, yaw: float = 0, pitch: float = 0) -> "Mesh":
        """Return a copy that is rotated by `pitch` about x, then by `yaw` about z, and then translated."""
        cos_yaw, cos_pitch = np.cos([yaw, pitch])
        sin_yaw, sin_pitch = np.sin([yaw, pitch])
        pitch_rotation = np.array([[1, 0, 0], [0, cos_pitch, sin_pitch], [0, -sin_pitch, cos_pitch]])
        yaw_rotation = np.array([[cos_yaw, sin_yaw, 0], [-sin_yaw, cos_yaw, 0], [0, 0, 1]])
        rotation = pitch_rotation @ yaw_rotation
        return replace(self, vertices=self.vertices @ rotation + translation, normals=self.normals @ rotation)


@cache
def triangulate_grid(row_count: int, column_count: int) -> np.ndarray:
    """Return the triangles of a grid of vertices. They face along (next column) x (next row)."""
    cell_origins = np.arange(row_count - 1)[:, None] * column_count + np.arange(column_count - 1)
    corner_offsets = np.array([0, 1, column_count + 1, 0, column_count + 1, column_count])
    return (cell_origins.reshape(-1, 1) + corner_offsets).reshape(-1, 3)


def _create_grid_mesh(vertex_grid: np.ndarray, normal_grid: np.ndarray) -> Mesh:
    """Return a white mesh from [row_count, column_count, 3] vertices and normals."""
    row_count, column_count, _ = vertex_grid.shape
    vertices = vertex_grid.reshape(-1, 3)
    triangles = triangulate_grid(row_count, column_count)
    return Mesh(vertices, normal_grid.reshape(-1, 3), np.ones_like(vertices), triangles)


@cache
def _create_unit_cube() -> Mesh:
    faces = []
    edges = np.array([-0.5, 0.5])
    for axis in range(3):
        for sign in (-1, 1):
            normal, right, up = np.roll(np.eye(3), -axis, axis=0) * [[sign], [sign], [1]]
            vertices = normal / 2 + edges[None, :, None] * right + edges[:, None, None] * up
            faces.append(_create_grid_mesh(vertices, np.broadcast_to(normal, vertices.shape)))
    return Mesh.concatenate(faces)


def _compute_signed_power(values: np.ndarray, exponent: float) -> np.ndarray:
    return np.sign(values.round(9)) * np.abs(values) ** exponent


@cache
def _create_unit_superellipsoid(
    horizontal_exponent: float, vertical_exponent: float, row_count: int, column_count: int
) -> Mesh:
    """Return a sphere if both exponents are 1. The shape approaches a cube as they approach 0."""
    latitude, longitude = np.meshgrid(
        np.linspace(-np.pi / 2, np.pi / 2, row_count), np.linspace(0, 2 * np.pi, column_count), indexing="ij"
    )

    def compute_surface(horizontal: float, vertical: float) -> np.ndarray:
        radius = _compute_signed_power(np.cos(latitude), vertical)
        x = radius * _compute_signed_power(np.cos(longitude), horizontal)
        y = radius * _compute_signed_power(np.sin(longitude), horizontal)
        z = _compute_signed_power(np.sin(latitude), vertical)
        return np.stack([x, y, z], axis=-1)

    vertices = compute_surface(horizontal_exponent, vertical_exponent) / 2
    # The normals form the dual superellipsoid.
    normals = compute_surface(2 - horizontal_exponent, 2 - vertical_exponent)
    return _create_grid_mesh(vertices, normals)


@dataclass
class Model:
    """Meshes around an origin on the floor. Furniture has its back at y = 0 and faces along y."""

    meshes: list[Mesh] = field(default_factory=list)

    def _add_mesh(
        self, unit: Mesh, size: Vector, center: Vector, color: ArrayLike, yaw: float = 0, pitch: float = 0
    ) -> None:
        """Scale, color, rotate and translate the unit-sized mesh `unit`, and add it."""
        mesh = Mesh(unit.vertices * size, unit.normals / size, unit.colors * color, unit.triangles)
        if yaw or pitch:
            self.meshes.append(mesh.transform(center, yaw, pitch))
        else:
            self.meshes.append(replace(mesh, vertices=mesh.vertices + center))

    def add_box(self, size: Vector, center: Vector, color: ArrayLike, pitch: float = 0) -> None:
        self._add_mesh(_create_unit_cube(), size, center, color, pitch=pitch)

    def add_emissive_box(self, size: Vector, center: Vector, color: ArrayLike) -> None:
        """Add a box that is not shaded, such as a screen or a window."""
        cube = _create_unit_cube()
        self._add_mesh(replace(cube, normals=0 * cube.normals), size, center, color)

    def add_rounded_box(
        self, size: Vector, center: Vector, color: ArrayLike, pitch: float = 0, roundness: float = 0.3
    ) -> None:
        """Add a cushion-like box, whose vertical profile is square at `roundness` 0 and elliptical at 1."""
        self._add_mesh(_create_unit_superellipsoid(0.25, roundness, 7, 13), size, center, color, pitch=pitch)

    def add_ellipsoid(self, size: Vector, center: Vector, color: ArrayLike) -> None:
        self._add_mesh(_create_unit_superellipsoid(1, 1, 7, 13), size, center, color)

    def add_cylinder(
        self, size: Vector, center: Vector, color: ArrayLike, taper: float = 1, pitch: float = 0
    ) -> None:
        """Add a cylinder with rounded edges, whose base is `taper` times as wide as its top."""
        cylinder = _create_unit_superellipsoid(1, 0.15, 6, 13)
        widths = 1 + (taper - 1) * (0.5 - cylinder.vertices[:, 2:])
        vertices = cylinder.vertices * np.hstack([widths, widths, np.ones_like(widths)])
        self._add_mesh(replace(cylinder, vertices=vertices), size, center, color, pitch=pitch)

    def add_leaf(self, length: float, base: Vector, color: ArrayLike, yaw: float, pitch: float) -> None:
        """Add a leaf that extends from the point `base` in the direction of `yaw` and `pitch`."""
        direction = np.array([-np.sin(yaw) * np.cos(pitch), np.cos(yaw) * np.cos(pitch), np.sin(pitch)])
        size = (0.42 * length, length, 0.012)
        center = tuple(base + direction * length / 2)
        self._add_mesh(_create_unit_superellipsoid(1.3, 1, 3, 9), size, center, color, yaw, pitch)

    def add_legs(self, span: tuple[float, float], center_y: float, height: float, color: ArrayLike) -> None:
        """Add four legs at the corners of a rectangle of size `span` that is centered on (0, `center_y`)."""
        for x in (-span[0] / 2, span[0] / 2):
            for y_offset in (-span[1] / 2, span[1] / 2):
                self.add_box((0.045, 0.045, height), (x, center_y + y_offset, height / 2), color)
