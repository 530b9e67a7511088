"""The policy of a distilled agent: a pretrained image backbone whose feature map the goal modulates."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from pr2l.errors import InputError, require, require_between
from pr2l.policies.actor_critic import ActorCritic
from pr2l.policies.base import MAX_WIDTH
from pr2l.policies.inputs import PolicyShape, stack_as_channels
from pr2l.runtime.extras import import_extra


class StudentPolicy(ActorCritic):
    """Fine-tunes a convolutional backbone from timm, on the tokens of the `PixelsWithGoal` encoder.

    The goal scales and shifts each channel of the feature map, as in FiLM (Perez et al., 2018). Each image of
    an observation has its own pass of the backbone.

    Args:
        backbone: The name of a convolutional model in timm.
        pretrained: Whether a new run downloads the backbone's weights. A checkpoint holds its own.
        stages: The number of the backbone's stages to keep. Each halves the resolution.
        channels: Number of channels of the feature map that the goal modulates.
        summary_size: Size of the vector that summarizes a frame.
    """

    def __init__(
        self,
        shape: PolicyShape,
        backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k",
        pretrained: bool = True,
        stages: int = 4,
        channels: int = 64,
        summary_size: int = 256,
        **kwargs: Any,
    ) -> None:
        super().__init__(shape, summary_size=summary_size, **kwargs)
        require(shape.is_pixels, "StudentPolicy needs the PixelsWithGoal encoder, with all its tokens")
        require_between(1, 8, stages=stages)
        require_between(1, MAX_WIDTH, channels=channels)
        timm = import_extra("timm", "StudentPolicy")
        self._backbone_name = backbone.removeprefix("timm/")
        self._is_pretrained = pretrained
        self._stage_count = stages
        # This also excludes timm's `hf-hub:` and `local-dir:` names, which would read files at every load.
        require(timm.is_model(self._backbone_name), f"policy.backbone {backbone!r} is not a model of timm")
        self.backbone = self._create_backbone(pretrained=False).eval()
        data_config = timm.get_pretrained_cfg(self._backbone_name)
        self.pixel_mean = nn.Buffer(255 * torch.tensor(data_config.mean)[:, None, None])
        self.pixel_std = nn.Buffer(255 * torch.tensor(data_config.std)[:, None, None])
        _, feature_count, rows, columns = self._measure_feature_map(shape.tokens - 1, shape.width // 3)
        self.projection = nn.Sequential(nn.Conv2d(feature_count, channels, 1), nn.GroupNorm(1, channels))
        self.goal_projection = nn.Linear(shape.width, 2 * channels)
        self.output = nn.Sequential(
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(channels * rows * columns, summary_size),
            nn.LayerNorm(summary_size),
            nn.ReLU(),
        )

    def _create_backbone(self, pretrained: bool) -> nn.Module:
        try:
            return import_extra("timm", "StudentPolicy").create_model(
                self._backbone_name,
                pretrained=pretrained,
                features_only=True,
                feature_cls="getter",
                out_indices=[self._stage_count - 1],
            )
        # timm and the Hub's client raise many types of exception.
        except Exception as error:
            action = "download the weights of" if pretrained else f"keep {self._stage_count} stages of"
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"cannot {action} policy.backbone {self._backbone_name!r} ({type(error).__name__}: {reason})"
            ) from error

    @torch.no_grad()
    def _measure_feature_map(self, height: int, width: int) -> torch.Size:
        try:
            return self.backbone(torch.zeros(1, 3, height, width))[0].shape
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"policy.backbone {self._backbone_name!r} does not accept the size {[height, width]}: {error}"
            ) from error

    def load_pretrained_weights(self) -> None:
        if self._is_pretrained:
            self.backbone.load_state_dict(self._create_backbone(pretrained=True).state_dict())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Batch normalization keeps its statistics, so that an output does not depend on the batch.
        self.backbone.eval()
        return self

    def summarise(self, tokens: Tensor, mask: Tensor) -> Tensor:
        pixels = (stack_as_channels(tokens[:, :-1], image_count=1) - self.pixel_mean) / self.pixel_std
        feature_map = self.projection(self.backbone(pixels)[0])
        goal_code = tokens[:, -1] / 127.5 - 1
        scale, shift = self.goal_projection(goal_code)[..., None, None].chunk(2, dim=1)
        return self.output(feature_map * (1 + scale) + shift)
