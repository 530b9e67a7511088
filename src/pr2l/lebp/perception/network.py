"""The network of the perception model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FeaturePyramid(nn.Module):
    """A backbone with a top-down feature pyramid, whose output has half the frame's resolution.

    Each level also receives the log depth of an empty floor, which encodes the camera's pitch.

    Args:
        backbone: A timm model that was created with `features_only=True`.
        width: The channel count of the pyramid.
    """

    def __init__(self, backbone: Any, width: int, output_channels: int) -> None:
        super().__init__()
        self.backbone = backbone
        self._pixel_mean = backbone.pretrained_cfg["mean"]
        self._pixel_std = backbone.pretrained_cfg["std"]
        level_channels = backbone.feature_info.channels()
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in level_channels)
        self.floors = nn.Parameter(0.1 * torch.randn(len(level_channels), width, 1, 1))
        self.blends = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
            for _ in level_channels
        )
        self.head = nn.Conv2d(width, output_channels, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, rgb: Tensor, log_floor_depth: Tensor) -> Tensor:
        """Map uint8 [batch, height, width, 3] frames to [batch, output_channels, height / 2, width / 2]."""
        mean = torch.tensor(self._pixel_mean).to(rgb.device)
        std = torch.tensor(self._pixel_std).to(rgb.device)
        feature_maps = self.backbone(((rgb / 255 - mean) / std).permute(0, 3, 1, 2))
        top_down = None
        for level in reversed(range(len(feature_maps))):
            size = feature_maps[level].shape[2:]
            features = self.laterals[level](feature_maps[level])
            floor_depth = F.interpolate(log_floor_depth[:, None], size).to(features.dtype)
            features = features + self.floors[level].to(features.dtype) * floor_depth
            if top_down is not None:
                features = features + F.interpolate(top_down, size)
            top_down = self.blends[level](features)
        return self.head(top_down).float()
