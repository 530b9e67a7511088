"""Sends a few current frames, with their prompts and the VLM's answers, to the loggers that take images."""

import time
from collections.abc import Sequence

from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers import TensorBoardLogger

from pr2l.agent import join_texts
from pr2l.evaluation.video import add_caption
from pr2l.training.env import TrainingEnv

_FRAME_COUNT = 4
_INTERVAL_SECONDS = 30


class SampleFrameLogger:
    def __init__(self) -> None:
        self._next_time = 0.0

    def log_frames(self, loggers: Sequence[Logger], env: TrainingEnv, step: int) -> None:
        if time.monotonic() < self._next_time:
            return
        self._next_time = time.monotonic() + _INTERVAL_SECONDS
        samples = zip(env.current_observations[:_FRAME_COUNT], env.current_answers, strict=False)
        for index, (observation, answer) in enumerate(samples):
            prompts = env.feature_extractor.format_prompts(observation.fields)
            image = add_caption(observation.rgb, join_texts(prompts), answer)
            for logger in loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_image(f"samples/{index}", image, step, dataformats="HWC")
                elif hasattr(logger, "log_image"):
                    logger.log_image(f"samples/{index}", [image], step)
