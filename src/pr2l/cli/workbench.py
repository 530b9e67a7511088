"""Creates the encoder, the prompts and the frames of `pr2l prompts`, `pictures` and `fidelity`."""

import logging
import re
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pr2l.cli.options import parse_options
from pr2l.cli.parser import ConfigParser
from pr2l.config.files import read_layers
from pr2l.config.sections import get_section
from pr2l.config.settings import format_options
from pr2l.encoders import FeatureExtractor, PromptedVLM
from pr2l.envs.config import EnvConfig
from pr2l.errors import require
from pr2l.prompts.sample_sources import load_samples
from pr2l.prompts.samples import Sample
from pr2l.runtime.files import expand_user_path

_GYMNASIUM_ID = re.compile(r"[\w.:/-]+-v\d+")
_OTHER_ENCODER_CLASS = re.compile(r"(pr2l\.encoders\.)?(?!PromptedVLM)\w+")
_FIXED_ENCODER_SETTINGS = {
    # In a run's disk cache, these features would evict those of training.
    "cache_dir": None,
    "cache_gb": 1,
    # The commands compare hidden states, also of prompts that lack the grounding field.
    "answers": None,
    "grounding_field": None,
    "grounding_heads": None,
}

log = logging.getLogger(__name__)


def _find_encoder_class(config_paths: list[Path]) -> str | None:
    """Return the last `model.encoder.class_path` in the configs, or None."""
    class_path = None
    for path in config_paths:
        for layer in read_layers(path):
            encoder = get_section(layer, "model.encoder")
            if isinstance(encoder, dict) and "class_path" in encoder:
                class_path = str(encoder["class_path"])
    return class_path


class WorkbenchInputs:
    """The inputs that the result of `parse_workbench_options` selects.

    Attributes:
        vlm: The encoder. Its weights are not loaded yet.
        templates: The distinct prompt templates, with the config's phrases inserted.
        phrases: The value of `--target`, as a phrase for the prompts.
    """

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._source_path = expand_user_path(options.source)
        require(
            self._source_path.exists() or _GYMNASIUM_ID.fullmatch(options.source),
            f"there is no file or directory {options.source}",
        )
        has_yaml_suffix = self._source_path.suffix.lower() in (".yaml", ".yml")
        self._is_source_config = has_yaml_suffix and self._source_path.is_file()
        config_paths = [self._source_path, *options.config] if self._is_source_config else options.config
        self._arguments = [*(f"--config={path}" for path in config_paths), *options.section_flags]
        self._sections = {name: f"model.{name}" for name in ("encoder", "env", "prompt", "phrases")}
        encoder_class = _find_encoder_class(config_paths)
        if encoder_class and _OTHER_ENCODER_CLASS.fullmatch(encoder_class):
            log.info("The config's encoder, %s, is replaced by a PromptedVLM.", encoder_class)
            del self._sections["encoder"]

        settings = self._parse_settings({})
        self._env_config: EnvConfig = settings.env
        self.vlm: PromptedVLM = settings.encoder
        self.phrases = {"target": options.target} if options.target else {}
        prompts = options.prompt
        if not prompts and settings.prompt:
            prompts = [settings.prompt] if isinstance(settings.prompt, str) else settings.prompt
        templates = [
            FeatureExtractor(self.vlm, prompt, phrases=settings.phrases).template for prompt in prompts
        ]
        self.templates = list(dict.fromkeys(templates))

    def _parse_settings(self, encoder_overrides: Mapping[str, Any]) -> Any:
        parser = ConfigParser(prog="pr2l")
        parser.add_argument(
            "--encoder", type=PromptedVLM, default={"class_path": "pr2l.encoders.PromptedVLM"}
        )
        parser.add_argument("--env", type=EnvConfig)
        parser.add_argument("--prompt", type=str | list[str] | None)
        parser.add_argument("--phrases", type=dict[str, str] | None)
        overrides = {**_FIXED_ENCODER_SETTINGS, **encoder_overrides}
        return parse_options(
            parser, [*self._arguments, *format_options(overrides, "encoder.")], self._sections
        )

    def create_encoder(self, overrides: Mapping[str, Any]) -> PromptedVLM:
        """Return a new encoder with the settings of `vlm`, except for `overrides`."""
        return self._parse_settings(overrides).encoder

    def load_samples(self, needs_labels: bool, needs_positions: bool = False) -> list[Sample]:
        """Load the frames of the `FRAMES` argument. The parameters are those of `load_samples`."""
        options = self._options
        source: Path | EnvConfig
        if self._is_source_config:
            source = self._env_config
        elif self._source_path.exists():
            source = self._source_path
        else:
            source = replace(self._env_config, id=options.source, factory=None)
        samples = load_samples(
            source, options.label, needs_labels, options.frames, options.gamma, needs_positions
        )
        if options.target:
            for sample in samples:
                sample.fields = sample.fields | {"target": options.target}
        return samples
