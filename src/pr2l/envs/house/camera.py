"""Renders surfaces with Panda3D's software renderer, which needs no display and no GPU."""

import math
from functools import cache
from typing import Any

import numpy as np
from panda3d import core
from PIL import Image

from pr2l.envs.house.meshes import Mesh
from pr2l.envs.house.surfaces import Surface, generate_texture

_HABITAT_CAMERA_HEIGHT = 0.88
_HABITAT_FIELD_OF_VIEW = 79
# The renderer has no anti-aliasing, so RGB frames are rendered this many times larger and then reduced.
_SUPERSAMPLING_FACTOR = 2
# The memory layout of Panda3D's vertex format `v3c4t2`.
_VERTEX_DTYPE = np.dtype([("position", "f4", 3), ("color", "u1", 4), ("uv", "f4", 2)])


@cache
def _get_graphics_pipe() -> Any:
    core.load_prc_file_data("", "notify-level error")
    pipe = core.GraphicsPipeSelection.get_global_ptr().make_pipe("TinyOffscreenGraphicsPipe", "p3tinydisplay")
    if pipe is None:
        raise RuntimeError("Panda3D cannot load its software renderer, which needs libX11")
    return pipe


@cache
def _get_texture(name: str) -> Any:
    pixels = generate_texture(name)
    texture = core.Texture(name)
    texture.setup_2d_texture(*pixels.shape, core.Texture.T_unsigned_byte, core.Texture.F_luminance)
    texture.set_ram_image(pixels.tobytes())
    texture.set_minfilter(core.SamplerState.FT_nearest_mipmap_nearest)
    texture.set_magfilter(core.SamplerState.FT_nearest)
    return texture


def _create_node(
    vertices: np.ndarray, colors: np.ndarray, triangles: np.ndarray, uv: np.ndarray | float = 0
) -> Any:
    """Return a scene graph node for a triangle mesh whose `colors` range from 0 to 255."""
    records = np.empty(len(vertices), _VERTEX_DTYPE)
    records["position"] = vertices
    records["color"][:, :3] = colors
    records["color"][:, 3] = 255
    records["uv"] = uv
    vertex_data = core.GeomVertexData("", core.GeomVertexFormat.get_v3c4t2(), core.Geom.UH_static)
    vertex_data.modify_array_handle(0).set_data(records.tobytes())
    primitive = core.GeomTriangles(core.Geom.UH_static)
    primitive.set_index_type(core.Geom.NT_uint32)
    primitive.modify_vertices().modify_handle().set_data(triangles.astype(np.uint32).tobytes())
    geometry = core.Geom(vertex_data)
    geometry.add_primitive(primitive)
    node = core.GeomNode("")
    node.add_geom(geometry, core.RenderState.make(core.ColorAttrib.make_vertex()))
    return core.NodePath(node)


def _create_surface_node(surface: Surface) -> Any:
    mesh = surface.mesh
    colors = 255 * mesh.colors.clip(0, 1)
    node = _create_node(mesh.vertices, colors, mesh.triangles, surface.texture_coordinates)
    if surface.texture_name:
        node.set_texture(_get_texture(surface.texture_name))
    return node


def _encode_indices(indices: np.ndarray) -> np.ndarray:
    """Return a color for each index, with 7 bits per channel. The lowest bit absorbs rendering errors."""
    digits = (indices[..., None] >> np.array([0, 7, 14])) & 127
    return digits * 2 + 1


def _decode_indices(colors: np.ndarray) -> np.ndarray:
    """Invert `_encode_indices`."""
    digits = (colors >> 1).astype(np.intp)
    return digits[..., 0] | (digits[..., 1] << 7) | (digits[..., 2] << 14)


def _compute_camera_rotation(heading: float, pitch: float) -> np.ndarray:
    """Return the matrix that maps row vectors from world axes to the camera's forward, right and up axes."""
    cos_heading = math.cos(heading)
    sin_heading = math.sin(heading)
    cos_pitch = math.cos(pitch)
    sin_pitch = math.sin(pitch)
    heading_rotation = np.array([[cos_heading, sin_heading, 0], [sin_heading, -cos_heading, 0], [0, 0, 1]])
    pitch_rotation = np.array([[cos_pitch, 0, sin_pitch], [0, 1, 0], [-sin_pitch, 0, cos_pitch]])
    return heading_rotation @ pitch_rotation


class _Renderer:
    """A scene graph, and an offscreen buffer to render it into."""

    def __init__(self, height: int, width: int, field_of_view: float) -> None:
        self._size = (width, height)
        pipe = _get_graphics_pipe()
        self._engine = core.GraphicsEngine(pipe)
        buffer_properties = core.FrameBufferProperties()
        buffer_properties.set_rgb_color(True)
        buffer_properties.set_depth_bits(1)
        window_properties = core.WindowProperties(size=self._size)
        buffer = self._engine.make_output(
            pipe, "", 0, buffer_properties, window_properties, core.GraphicsPipe.BF_refuse_window
        )
        self._output_texture = core.Texture()
        buffer.add_render_texture(self._output_texture, core.GraphicsOutput.RTM_copy_ram)
        buffer.set_clear_color((0, 0, 0, 1))
        lens = core.PerspectiveLens()
        lens.set_film_size(width, height)
        lens.set_fov(field_of_view)
        lens.set_near_far(0.1, 50)
        root = core.NodePath("")
        # Panda3D's default order follows memory addresses, so ties in depth would differ between processes.
        root.set_bin("unsorted", 0)
        self._scene = root.attach_new_node("")
        self._camera = root.attach_new_node(core.Camera("", lens))
        buffer.make_display_region().set_camera(self._camera)

    def set_nodes(self, nodes: list[Any]) -> None:
        self._scene.node().remove_all_children()
        for node in nodes:
            node.reparent_to(self._scene)

    def render_image(self, camera_position: list[float], heading: float, pitch: float) -> Image.Image:
        self._camera.set_pos_hpr(*camera_position, math.degrees(heading) - 90, -math.degrees(pitch), 0)
        self._engine.render_frame()
        # Panda3D collects these only in a task of its own main loop, which does not run here.
        core.TransformState.garbage_collect()
        core.RenderState.garbage_collect()
        return Image.frombuffer("RGB", self._size, self._output_texture.get_ram_image(), "raw", "BGRX", 0, -1)

    def close(self) -> None:
        self._engine.remove_all_windows()


class Camera:
    """A pinhole camera, by default Habitat's. Headings and pitches are radians; a positive pitch looks down.

    Args:
        image_height: The frame's height in pixels.
        image_width: The frame's width in pixels.
        enable_depth: Whether `render_depth_and_segmentation` can be called.
        camera_height: Meters above the floor.
        field_of_view: The horizontal field of view in degrees.
    """

    def __init__(
        self,
        image_height: int,
        image_width: int,
        enable_depth: bool,
        camera_height: float = _HABITAT_CAMERA_HEIGHT,
        field_of_view: float = _HABITAT_FIELD_OF_VIEW,
    ) -> None:
        self._camera_height = camera_height
        self._rgb_renderer = _Renderer(
            image_height * _SUPERSAMPLING_FACTOR, image_width * _SUPERSAMPLING_FACTOR, field_of_view
        )
        # This renders each triangle's index as its color, which gives each pixel's plane and surface.
        self._index_renderer = _Renderer(image_height, image_width, field_of_view) if enable_depth else None
        # In the camera's axes, the ray through a pixel is (1, `_ray_right`, `_ray_up`).
        pixel_size = 2 * math.tan(math.radians(field_of_view / 2)) / image_width
        self._ray_right = (np.arange(image_width) - (image_width - 1) / 2) * pixel_size
        self._ray_up = ((image_height - 1) / 2 - np.arange(image_height))[:, None] * pixel_size

    def set_scene(self, surfaces: list[Surface]) -> None:
        """Replace the rendered scene with `surfaces`."""
        self._rgb_renderer.set_nodes([_create_surface_node(surface) for surface in surfaces])
        if self._index_renderer is None:
            return
        mesh = Mesh.concatenate([surface.mesh for surface in surfaces])
        self._triangle_vertices = mesh.vertices[mesh.triangles]  # [triangle_count, 3, 3]
        triangle_counts = [len(surface.mesh.triangles) for surface in surfaces]
        self._triangle_surface_indices = np.repeat(np.arange(len(surfaces)), triangle_counts)
        # No two triangles share a vertex here, so that each can have its own color.
        vertex_indices = np.arange(mesh.triangles.size)
        colors = _encode_indices(vertex_indices // 3)
        node = _create_node(self._triangle_vertices.reshape(-1, 3), colors, vertex_indices.reshape(-1, 3))
        self._index_renderer.set_nodes([node])

    def render_rgb(self, position: np.ndarray, heading: float, pitch: float = 0) -> np.ndarray:
        """Return the [height, width, 3] frame that is seen from the floor position `position`."""
        image = self._rgb_renderer.render_image([*position, self._camera_height], heading, pitch)
        return np.array(image.reduce(_SUPERSAMPLING_FACTOR))

    def render_depth_and_segmentation(
        self, position: np.ndarray, heading: float, pitch: float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's depth in meters along the camera's axis, and the index of its surface."""
        assert self._index_renderer is not None
        camera_position = [*position, self._camera_height]
        image = self._index_renderer.render_image(camera_position, heading, pitch)
        triangle_indices = _decode_indices(np.asarray(image))
        # This equals `np.unique(..., return_inverse=True)`, without the cost of sorting the pixels.
        is_visible = np.bincount(triangle_indices.ravel()) > 0
        visible_triangles = self._triangle_vertices[np.flatnonzero(is_visible)]
        inverse_indices = (is_visible.cumsum() - 1)[triangle_indices]
        vertices = (visible_triangles - camera_position) @ _compute_camera_rotation(heading, pitch)
        depth = self._intersect_rays(vertices, inverse_indices)
        return depth.astype(np.float32), self._triangle_surface_indices[triangle_indices]

    def _intersect_rays(self, vertices: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the depth at which each pixel's ray meets the plane of its triangle.

        Args:
            vertices: The [triangle_count, 3, 3] triangles in the camera's axes.
            indices: Each pixel's index into `vertices`.
        """
        normals = np.cross(vertices[:, 1] - vertices[:, 0], vertices[:, 2] - vertices[:, 0])
        plane_offsets = (normals * vertices[:, 0]).sum(axis=1)[indices]
        forward, right, up = normals.T.take(indices, axis=1)
        depth = plane_offsets / np.maximum(forward + right * self._ray_right + up * self._ray_up, 1e-12)
        # A pixel's ray can miss a triangle that is seen almost edge-on.
        vertex_depths = vertices[..., 0]
        return depth.clip(vertex_depths.min(axis=1).clip(0)[indices], vertex_depths.max(axis=1)[indices])

    def close(self) -> None:
        self._rgb_renderer.close()
        if self._index_renderer is not None:
            self._index_renderer.close()
