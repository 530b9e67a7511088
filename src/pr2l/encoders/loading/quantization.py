"""Validation and dtype handling of pre-quantized checkpoints, in addition to transformers' loading."""

import logging
from typing import Any

import torch

from pr2l.encoders.vlm.optimized.conditions import is_standard_module
from pr2l.errors import require

# It warns about optional kernels on import, and about each dtype that it casts to float16.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)


def _get_quantization_settings(config: Any) -> dict[str, Any]:
    for candidate in (config, config.get_text_config()):
        if settings := getattr(candidate, "quantization_config", None):
            return settings
    return {}


def check_quantization(model: str, config: Any) -> None:
    """Raise an error if the checkpoint's quantization method is unknown, or its package is missing."""
    settings = _get_quantization_settings(config)
    if not settings:
        return
    # This imports every quantization method and accelerate, which other models do not need.
    from transformers.quantizers import AutoHfQuantizer

    # transformers would load the weights of an unknown method as if they were not quantized.
    require(
        AutoHfQuantizer.supports_quant_method(settings),
        f"{model!r} is quantized with {settings.get('quant_method')!r}, "
        "which this version of transformers does not support",
    )
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
    quantizer.validate_environment(device_map=None, weights_only=True)


def depends_on_batch(config: Any) -> bool:
    """Return whether the quantization makes a frame's output depend on the other frames in its batch.

    LLM.int8 leaves a column unquantized in all rows if it has an outlier anywhere in the batch.
    """
    settings = _get_quantization_settings(config)
    return bool(settings.get("load_in_8bit")) and settings.get("llm_int8_threshold") != 0


def cast_unquantized_parameters(model: Any, dtype: torch.dtype) -> None:
    """Cast the unquantized parameters to `dtype`. transformers does not cast weights that it renames."""
    float32_names = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    for module_name, module in model.named_modules():
        if not is_standard_module(module):
            continue
        for name, parameter in module.named_parameters(module_name, recurse=False):
            stays_float32 = parameter.dtype == torch.float32 and any(part in name for part in float32_names)
            if parameter.is_floating_point() and not stays_float32:
                parameter.data = parameter.data.to(dtype)
