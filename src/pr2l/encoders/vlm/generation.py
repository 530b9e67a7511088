"""A model's generation config, and transformers' `generate` for the settings that batched decoding lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from pr2l.encoders.loading.source import silence_transformers
from pr2l.encoders.vlm.decoding import Decoding
from pr2l.errors import InputError, require

# `Decoding` implements these. Any setting that is in none of the sets below takes the general path.
_BATCHED_SETTINGS = {"eos_token_id", "repetition_penalty", "suppress_tokens", "top_k", "top_p"}
# The encoder's own arguments replace these, or they do not change a single greedy or sampled sequence.
_IGNORED_SETTINGS = {
    *("do_sample", "temperature", "max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time"),
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping"),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    *("return_dict_in_generate", "transformers_version", "_from_model_config"),
}
_SAMPLING_SETTINGS = {"top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"}
# Qwen2-VL publishes top_k=1 and top_p=0.001. Each of them leaves a single token to sample from.
_MAX_GREEDY_TOP_P = 0.01


@dataclass(frozen=True)
class GenerationSettings:
    """How the effective generation config differs from the model's, and from what `Decoding` supports."""

    overrides: dict[str, Any]  # the values that replace those of the model's generation config
    unbatched: dict[str, Any]  # the active settings that only `generate` implements

    @classmethod
    def from_config(cls, config: Any, user_settings: Mapping[str, Any], decoding: Decoding) -> Self:
        """Combine the model's generation `config` with the encoder's `generation` argument."""
        names = transformers.GenerationConfig().to_dict().keys() - _IGNORED_SETTINGS
        unknown_names = sorted(user_settings.keys() - names)
        require(
            not unknown_names,
            f"generation has {unknown_names}, which are not settings of transformers' GenerationConfig "
            "or are controlled by the encoder's own arguments",
        )
        if not decoding.temperature:
            names -= _SAMPLING_SETTINGS
        published = {name: getattr(config, name) for name in sorted(names)}
        effective = dict(published)
        if published.get("top_k") == 1:
            effective["top_k"] = None
        if published.get("top_p") is not None and published["top_p"] <= _MAX_GREEDY_TOP_P:
            effective["top_p"] = None
        effective.update((name, value) for name, value in user_settings.items() if name in names)
        _check_batched_settings(effective, decoding)

        defaults = transformers.GenerationConfig._get_default_generation_params()
        overrides = {name: value for name, value in effective.items() if value != published[name]}
        unbatched = {
            name: value
            for name, value in effective.items()
            if name not in _BATCHED_SETTINGS and value and value != defaults.get(name)
        }
        return cls(overrides, unbatched)

    def get_fingerprint_entries(self) -> dict[str, Any]:
        """Return what differs from batched decoding with the model's own generation config."""
        batched = {name: value for name, value in self.overrides.items() if name in _BATCHED_SETTINGS}
        return batched | self.unbatched


def _check_batched_settings(settings: Mapping[str, Any], decoding: Decoding) -> None:
    config = transformers.GenerationConfig()
    vars(config).update(settings)
    try:
        decoding.build_logits_processors(config, torch.device("cpu"))
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"invalid generation setting: {error}") from error


def generate_states(
    model: Any, inputs: Mapping[str, Tensor], state_indices: Sequence[int], decoding: Decoding
) -> tuple[Tensor, list[int]]:
    """Run `generate` on one frame's `inputs`. Return [tokens, layers, width] states and the answer's ids."""
    sampling = {"temperature": decoding.temperature} if decoding.temperature else {}
    device = inputs["input_ids"].device
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), silence_transformers():
        torch.default_generator.manual_seed(decoding.seed)
        if gpus:
            torch.cuda.manual_seed(decoding.seed)
        output = model.generate(
            **inputs,
            **sampling,
            do_sample=bool(sampling),
            num_beams=1,
            num_return_sequences=1,
            max_time=None,
            min_new_tokens=decoding.min_new_tokens,
            max_new_tokens=decoding.max_new_tokens,
            use_cache=True,
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
    if "decoder_hidden_states" in output:
        decoder_steps = output.decoder_hidden_states
        steps = [output.encoder_hidden_states, *decoder_steps]
    else:
        decoder_steps = output.hidden_states
        steps = decoder_steps
    states = torch.cat([torch.stack([step[index] for index in state_indices], dim=2)[0] for step in steps])
    return states, output.sequences[0, -len(decoder_steps) :].tolist()
