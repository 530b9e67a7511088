"""Frozen models that turn a frame and a prompt into tokens."""

from pr2l.encoders.base import Encoder
from pr2l.encoders.baselines.image_models import R3M, VC1, ImageModel
from pr2l.encoders.baselines.minecraft import VPT, MineCLIP, Steve1
from pr2l.encoders.baselines.pixels import Blind, Pixels
from pr2l.encoders.baselines.similarity import SiglipSimilarity
from pr2l.encoders.baselines.text_embedding import PixelsWithText, VisionTowerWithText
from pr2l.encoders.encoding import Encoding, Features, Group
from pr2l.encoders.feature_extractor import FeatureExtractor
from pr2l.encoders.goals import PixelsWithGoal
from pr2l.encoders.readout import Readout
from pr2l.encoders.remembering import EpisodeMemory, RememberingEncoder
from pr2l.encoders.vlm.encoders import PromptedVLM, QFormer, VisionTower

__all__ = [
    "R3M",
    "VC1",
    "VPT",
    "Blind",
    "Encoder",
    "Encoding",
    "EpisodeMemory",
    "FeatureExtractor",
    "Features",
    "Group",
    "ImageModel",
    "MineCLIP",
    "Pixels",
    "PixelsWithGoal",
    "PixelsWithText",
    "PromptedVLM",
    "QFormer",
    "Readout",
    "RememberingEncoder",
    "SiglipSimilarity",
    "Steve1",
    "VisionTower",
    "VisionTowerWithText",
]
