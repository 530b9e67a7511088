"""Renders frames with the VLM's answer as a caption, and writes them as videos."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pr2l.artifacts.output_signatures import SOFTWARE_NAME
from pr2l.envs.actor import ActorOutput
from pr2l.envs.spec import EnvSpec, Observation
from pr2l.envs.vector.adapter import StepResult
from pr2l.evaluation.runner import EpisodeRecorder
from pr2l.runtime.files import replace_atomically

_MIN_WIDTH = 512
_FONT_SIZE = 16
_LINE_HEIGHT = 22
_CHARACTER_WIDTH = 8.5
_MARGIN = 8
_MAX_TEXT_LINES = 4
_FRAMES_PER_SECOND = 5
_IMAGES_PER_ROW = 4
_OVERLAY_COLOR = (255, 0, 255)
_MAX_OVERLAY_OPACITY = 0.6
_SUCCESS_LABELS = {None: "the end", True: "success", False: "failure"}


def add_caption(frame: np.ndarray, heading: str, text: str) -> np.ndarray:
    """Return `frame`, upscaled if it is narrow, above `heading` and `text`.

    The height and width of the result are even, as H.264 requires.
    """
    frame_height, frame_width = frame.shape[:2]
    scale = math.ceil(_MIN_WIDTH / frame_width)
    scaled_size = frame_width * scale, frame_height * scale
    image = Image.fromarray(frame).resize(scaled_size, Image.Resampling.NEAREST)
    height = image.height + 2 * _MARGIN + (1 + _MAX_TEXT_LINES) * _LINE_HEIGHT
    canvas = Image.new("RGB", (image.width + image.width % 2, height + height % 2))
    canvas.paste(image)

    line_length = int((image.width - 2 * _MARGIN) / _CHARACTER_WIDTH)
    text_lines = textwrap.wrap(text, line_length, max_lines=_MAX_TEXT_LINES)
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(_FONT_SIZE)
    for line_index, line in enumerate([textwrap.shorten(heading, line_length), *text_lines]):
        top = image.height + _MARGIN + line_index * _LINE_HEIGHT
        draw.text((_MARGIN, top), line, fill="darkgray" if line_index == 0 else "white", font=font)
    return np.asarray(canvas)


def overlay_grounding_map(frame: np.ndarray, grounding_map: np.ndarray) -> np.ndarray:
    """Return `frame` tinted by a [rows, columns] map, whose range is scaled to the range of opacities."""
    weights = grounding_map - grounding_map.min()
    opacities = _MAX_OVERLAY_OPACITY * weights / (weights.max() or 1)
    image = Image.fromarray(frame)
    mask = Image.fromarray((255 * opacities).round().astype(np.uint8))
    tint = Image.new("RGB", image.size, _OVERLAY_COLOR)
    return np.asarray(Image.composite(tint, image, mask.resize(image.size, Image.Resampling.BILINEAR)))


def tile_images(images: Sequence[np.ndarray]) -> np.ndarray:
    """Return `images` in rows of up to four, each at the height of the first."""
    height = len(images[0])
    tiles = [_resize_to_height(image, height) for image in images]
    rows = [np.hstack(row) for row in itertools.batched(tiles, _IMAGES_PER_ROW)]
    width = max(row.shape[1] for row in rows)
    return np.vstack([np.pad(row, [(0, 0), (0, width - row.shape[1]), (0, 0)]) for row in rows])


def _resize_to_height(image: np.ndarray, height: int) -> np.ndarray:
    width = max(round(image.shape[1] * height / len(image)), 1)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.NEAREST))


class VideoWriter:
    """Encodes an MP4 file frame by frame. The file appears at `path` only when `finish` is called."""

    def __init__(self, path: Path) -> None:
        self._resources = ExitStack()
        partial_path = self._resources.enter_context(replace_atomically(path))
        self._container = self._resources.enter_context(av.open(str(partial_path), "w", format="mp4"))
        self._container.metadata["comment"] = SOFTWARE_NAME
        self._stream = self._container.add_stream("libx264", _FRAMES_PER_SECOND, pix_fmt="yuv420p")
        self._is_empty = True
        self._panel: np.ndarray | None = None

    def add_frame(self, frame: np.ndarray, heading: str, text: str, panel: np.ndarray | None = None) -> None:
        """Append a captioned frame. `panel` is shown to its right, until another panel replaces it."""
        if panel is not None:
            self._panel = panel
        if self._panel is not None:
            frame = np.hstack([_resize_to_height(frame, len(self._panel)), self._panel])
        image = add_caption(frame, heading, text)
        if self._is_empty:
            self._stream.height, self._stream.width = image.shape[:2]
            self._is_empty = False
        self._encode_frame(av.VideoFrame.from_ndarray(image, format="rgb24"))

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        """Encode and write `frame`. None flushes the encoder."""
        try:
            self._container.mux(self._stream.encode(frame))
        except OSError as error:
            # `replace_atomically` deletes the partial file, and raises an error that names the path.
            self._resources.__exit__(type(error), error, error.__traceback__)

    def finish(self) -> None:
        self._encode_frame(None)
        self._resources.close()

    def discard(self) -> None:
        """Close and delete the partial file."""
        self._resources.__exit__(GeneratorExit, GeneratorExit(), None)


class VideoRecorder(EpisodeRecorder):
    """Writes one video frame for each step of an episode, and one for its last observation.

    Args:
        overlay_grounding: Draw the actor's grounding maps. An image then appears once for each prompt.
    """

    needs_every_frame = True

    def __init__(
        self, path: Path, episode_index: int, env_spec: EnvSpec, overlay_grounding: bool = True
    ) -> None:
        self._writer = VideoWriter(path)
        self._episode_index = episode_index
        self._env_spec = env_spec
        self._step_count = 0
        self._overlay_grounding = overlay_grounding
        self._tiles_per_image = 1

    def _draw_observation(
        self, observation: Observation, grounding_maps: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        has_overlay = self._overlay_grounding and len(grounding_maps) > 0
        if has_overlay:
            # The last observation and those within a chunk have no maps, but need the same frame size.
            self._tiles_per_image = len(grounding_maps) // len(observation.images)
        tiles = [image for image in observation.images for _ in range(self._tiles_per_image)]
        if has_overlay:
            tiles = list(map(overlay_grounding_map, tiles, grounding_maps))
        return tile_images(tiles)

    def record_step(self, observation: Observation, actor_output: ActorOutput, step: StepResult) -> None:
        self._step_count += 1
        action = self._env_spec.to_env_action(actor_output.action)
        if self._env_spec.is_continuous:
            action = np.array2string(action.ravel(), precision=2, suppress_small=True)
        heading = f"episode {self._episode_index}, step {self._step_count}, action {action}"
        panel = actor_output.render_panel() if actor_output.render_panel else None
        frame = self._draw_observation(observation, actor_output.grounding_maps)
        caption = ": ".join(filter(None, [", ".join(actor_output.prompt_values), actor_output.text]))
        self._writer.add_frame(frame, heading, caption, panel)

    def finish(self, last_step: StepResult, outcome: dict[str, Any]) -> None:
        label = _SUCCESS_LABELS[last_step.success]
        heading = f"episode {self._episode_index}, {label}, return {outcome['return']:g}"
        self._writer.add_frame(self._draw_observation(last_step.observation), heading, "")
        self._writer.finish()

    def discard(self) -> None:
        self._writer.discard()
