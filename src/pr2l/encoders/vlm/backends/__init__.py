"""The backends, which implement what differs between VLM architectures."""

from typing import Any

from pr2l.encoders.vlm.backends.base import VLMBackend
from pr2l.encoders.vlm.backends.gemma import Gemma3, Gemma4
from pr2l.encoders.vlm.backends.generic import GenericBackend
from pr2l.encoders.vlm.backends.instructblip import InstructBlip
from pr2l.encoders.vlm.backends.llava import Llava
from pr2l.encoders.vlm.backends.prismatic import Prismatic
from pr2l.encoders.vlm.backends.qwen import Qwen
from pr2l.encoders.vlm.backends.smolvlm import SmolVLM

# The keys are the values of `model_type` in transformers' configs.
BACKENDS: dict[str, type[VLMBackend]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": SmolVLM,
    "instructblip": InstructBlip,
    "llava": Llava,
    "prismatic": Prismatic,
    "qwen2_5_vl": Qwen,
    "qwen2_vl": Qwen,
    "qwen3_5": Qwen,
    "qwen3_vl": Qwen,
    "smolvlm": SmolVLM,
}


def get_backend_class(config: Any) -> type[VLMBackend]:
    """Return the backend for the model that `config` describes."""
    # LLaVA's class also hosts other towers, such as Pixtral's, which take the general path.
    if config.model_type == "llava" and not config.vision_config.model_type.startswith(("clip", "siglip_")):
        return GenericBackend
    return BACKENDS.get(config.model_type, GenericBackend)
