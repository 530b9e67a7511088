"""Renders upright images from Meta-World's cameras, without a display."""

import atexit
import functools
import importlib
import os
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from pr2l.errors import InputError, require, require_between

# These cameras are mounted upside down. A rotation corrects that, whereas a flip would mirror the scene.
_INVERTED_CAMERAS = ("corner", "corner2", "corner3", "corner4")
CAMERAS = (*_INVERTED_CAMERAS, "topview", "behindGripper", "gripperPOV")
_MAX_SCENE_GEOMS = 1000


@dataclass(frozen=True)
class RenderSettings:
    """The arguments of `MetaWorld` that have the same names."""

    image_size: int
    antialiasing: bool
    shadows: bool

    def __post_init__(self) -> None:
        require(isinstance(self.image_size, int), f"image_size must be an integer; got {self.image_size!r}")
        require_between(16, 2048, image_size=self.image_size)


@functools.cache
def _get_gl_context() -> Any:
    """Return the OpenGL context that all renderers of this process share.

    With one context for each renderer, closing one could delete the buffers of another, whose frames would
    then be black.
    """
    # torch imports Triton lazily, as for its first optimizer. If Mesa has loaded its own LLVM by then,
    # Triton binds to those symbols, and the process ends with a segmentation fault.
    with suppress(ImportError):
        importlib.import_module("triton")
    # MuJoCo's default on Linux is GLFW, which needs a display.
    uses_egl = sys.platform == "linux" and os.environ.get("MUJOCO_GL", "").lower() in ("", "egl")
    try:
        if uses_egl:
            from mujoco.egl import GLContext
        else:
            from mujoco import GLContext
        context = GLContext(1, 1)
        context.make_current()
    except Exception as error:
        # The exception's type depends on which library is missing.
        raise InputError(
            f"Meta-World cannot create an OpenGL context ({type(error).__name__}: {error}). To render with "
            "EGL, leave MUJOCO_GL unset and install Debian's packages libegl1, libgl1 and libgl1-mesa-dri"
        ) from None
    atexit.register(context.free)
    return context


def _free_buffers(buffers: mujoco.MjrContext) -> None:
    _get_gl_context().make_current()
    buffers.free()


class Renderer:
    """Renders one simulation. It changes only the visual settings of `model`."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData, settings: RenderSettings) -> None:
        self._model = model
        self._data = data
        self._viewport = mujoco.MjrRect(0, 0, settings.image_size, settings.image_size)
        model.vis.global_.offwidth = settings.image_size
        model.vis.global_.offheight = settings.image_size
        if not settings.antialiasing:
            model.vis.quality.offsamples = 0
        if not settings.shadows:
            model.vis.quality.shadowsize = 0

        self._scene = mujoco.MjvScene(model, _MAX_SCENE_GEOMS)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = settings.shadows
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = settings.shadows
        _get_gl_context().make_current()
        self._buffers = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        # It also runs if this object is garbage-collected, when another library's context may be current.
        self._finalizer = weakref.finalize(self, _free_buffers, self._buffers)
        self._finalizer.atexit = False

    def render(self, camera_name: str) -> np.ndarray:
        """Return the upright uint8 [image_size, image_size, 3] image of one of `CAMERAS`."""
        camera = mujoco.MjvCamera()
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = self._model.camera(camera_name).id
        mujoco.mjv_updateScene(
            self._model, self._data, mujoco.MjvOption(), None, camera, mujoco.mjtCatBit.mjCAT_ALL, self._scene
        )
        pixels = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        _get_gl_context().make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._buffers)
        mujoco.mjr_render(self._viewport, self._scene, self._buffers)
        mujoco.mjr_readPixels(pixels, None, self._viewport, self._buffers)
        image = pixels[::-1]  # OpenGL returns the bottom row first.
        if camera_name in _INVERTED_CAMERAS:
            image = np.rot90(image, 2)
        return image.copy()

    def close(self) -> None:
        self._finalizer()
