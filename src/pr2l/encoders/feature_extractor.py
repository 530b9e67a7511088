"""The pipeline from a frame to a policy's input: prompt template, encoder, readout and PCA."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor

from pr2l.encoders.base import Encoder, Frames
from pr2l.encoders.encoding import Features
from pr2l.encoders.pca import PCA
from pr2l.encoders.readout import Readout
from pr2l.encoders.remembering import EpisodeMemory, RememberingEncoder
from pr2l.errors import require, require_between
from pr2l.runtime.prompt_templates import Prompt, insert_phrases, list_distinct_field_names, migrate_template

MAX_PROMPTS = 64


class FeatureExtractor:
    """An encoder together with its prompt templates, its readout and, once it is fitted, its PCA.

    Args:
        encoder: Frozen model that turns a frame and a prompt into tokens.
        prompt: Prompt template. Its `{name}` placeholders are filled from `phrases`, and then from each
            frame's fields. With a list, each frame is encoded once with each template. It is ignored if the
            encoder takes no prompt.
        readout: Selection and pooling of the encoder's tokens. The default keeps all tokens.
        phrases: Constant text for placeholders of `prompt`, by name.
    """

    def __init__(
        self,
        encoder: Encoder,
        prompt: str | Sequence[str] | None,
        readout: Readout | None = None,
        phrases: Mapping[str, str] | None = None,
    ) -> None:
        require(
            prompt is not None or not encoder.reads_prompt,
            f"{type(encoder).__name__} needs a prompt: set model.prompt (to '' for an empty one)",
        )
        self.encoder = encoder
        self._source_templates = _list_templates(prompt) if encoder.reads_prompt else [""]
        self._phrases = dict(phrases or {})
        self.templates = [insert_phrases(template, self._phrases) for template in self._source_templates]
        require(
            self.prompt_count == 1 or not isinstance(encoder, RememberingEncoder),
            f"{type(encoder).__name__} keeps one recurrent state for each episode, so it takes one prompt; "
            f"got {self.prompt_count}",
        )
        for template in self.templates:
            encoder.check_prompt(template)
        self.field_names = list_distinct_field_names(self.templates)
        self.readout = readout or Readout()
        encoder.check_readout(self.readout)
        self.pca: PCA | None = None

    @property
    def prompt_count(self) -> int:
        """The number of `Features` that each frame gives."""
        return len(self.templates)

    @property
    def template(self) -> str:
        """The first prompt template, with its phrases inserted."""
        return self.templates[0]

    @property
    def _grounding_field(self) -> str | None:
        return getattr(self.encoder, "grounding_field", None)

    def fingerprint(self) -> dict[str, Any]:
        """Return the encoder's fingerprint, including the readout and the prompt templates."""
        fingerprint = self.encoder.fingerprint(self.readout)
        fingerprint["prompt"] = self.template if self.prompt_count == 1 else list(self.templates)
        if self._grounding_field and self._grounding_field in self._phrases:
            # The templates contain this phrase as plain text, so they do not show which part is the field.
            prompts = self.format_example_prompts()
            fingerprint["grounding_spans"] = [
                list(prompt.field_spans[self._grounding_field]) for prompt in prompts
            ]
        if self.prompt_count == 1 and migrate_template(self.template) != self.template:
            # Features that format version 1 stored under this template came from another prompt.
            fingerprint["keeps_closing_braces"] = True
        return fingerprint

    def check_image_count(self, image_count: int) -> None:
        """Reject observations of several images if the encoder would treat them as consecutive frames."""
        require(
            image_count == 1 or not isinstance(self.encoder, RememberingEncoder),
            f"{type(self.encoder).__name__} remembers one camera's earlier frames, but each observation has "
            f"{image_count} images: set env.image_key to one entry, and do not stack frames",
        )

    def format_prompt(self, fields: Mapping[str, str], prompt_index: int = 0) -> Prompt:
        """Fill one template's placeholders from `fields`, and validate the resulting prompt."""
        prompt = Prompt.from_template(self._source_templates[prompt_index], fields, self._phrases)
        self.encoder.check_prompt(prompt)
        return prompt

    def format_prompts(self, fields: Mapping[str, str]) -> list[Prompt]:
        """Return the result of `format_prompt` for each template. Each must have any `grounding_field`."""
        prompts = [self.format_prompt(fields, index) for index in range(self.prompt_count)]
        grounding_field = self._grounding_field
        for prompt, template in zip(prompts, self._source_templates, strict=True):
            require(
                not grounding_field or grounding_field in prompt.field_spans,
                f"encoder.grounding_field is {grounding_field!r}, but the prompt {template!r} lacks it",
            )
        return prompts

    def format_example_prompts(self) -> list[Prompt]:
        """Return the prompts in which the value of each field is its name."""
        return self.format_prompts({name: name for name in self.field_names})

    def __call__(
        self,
        frames: Frames,
        fields: Sequence[Mapping[str, str]],
        apply_pca: bool = True,
        memories: Sequence[EpisodeMemory] = (),
    ) -> list[Features]:
        """Return the features for the policy. The arguments and the order are those of `extract_jointly`."""
        return self.extract_jointly([self], frames, fields, apply_pca, memories)[0]

    @staticmethod
    def extract_jointly(
        extractors: Sequence["FeatureExtractor"],
        frames: Frames,
        fields: Sequence[Mapping[str, str]],
        apply_pca: bool = True,
        memories: Sequence[EpisodeMemory] = (),
    ) -> list[list[Features]]:
        """Return each extractor's features of `frames`, from one call of the encoder.

        An extractor gives `prompt_count` consecutive `Features` for each frame.

        Args:
            extractors: Feature extractors that share their encoder and readout.
            frames: uint8 [batch, height, width, 3] frames.
            fields: Values of the prompt's placeholders, for each frame.
            apply_pca: If false, the features are returned as they are before the PCA.
            memories: One memory for each frame of the first extractor, then of the second, and so on.
        """
        encoder = extractors[0].encoder
        readout = extractors[0].readout
        uses_pca = apply_pca and readout.pca_width is not None
        if uses_pca:
            require(
                all(extractor.pca for extractor in extractors),
                "readout.pca_width needs trajectories to fit on, or a checkpoint in model.init_from",
            )
        prompts = [
            prompt
            for extractor in extractors
            for values in fields
            for prompt in extractor.format_prompts(values)
        ]
        repeated_frames: Any = [
            frame for extractor in extractors for frame in frames for _ in extractor.templates
        ]
        if isinstance(encoder, RememberingEncoder):
            all_features = encoder.encode(repeated_frames, prompts, readout, memories)
        else:
            all_features = encoder.encode(repeated_frames, prompts, readout)

        outputs = []
        remaining_features = iter(all_features)
        for extractor in extractors:
            batch = list(islice(remaining_features, len(fields) * extractor.prompt_count))
            if uses_pca:
                batch = [extractor._apply_pca(features) for features in batch]
            outputs.append(batch)
        return outputs

    def get_layer_width(self, tokens: Tensor) -> int:
        """Return the width of one layer in the readout's `tokens`, and check `pca_width` against it."""
        width = tokens.shape[-1]
        if self.readout.join_layers == "width":
            width //= self.encoder.layer_count
        require_between(1, width, pca_width=self.readout.pca_width)
        require(
            tokens.is_floating_point() or not self.readout.pca_width,
            f"readout.pca_width needs floating-point features, not {tokens.dtype} pixels",
        )
        return width

    def split_layers(self, features: Features) -> Tensor:
        """Undo the readout's `join_layers`, and return [layers, tokens, width]."""
        tokens = features.tokens[:, 0]
        if self.readout.join_layers == "width":
            return tokens.unflatten(1, (self.encoder.layer_count, -1)).transpose(0, 1)
        return tokens.unflatten(0, (self.encoder.layer_count, -1))

    def _apply_pca(self, features: Features) -> Features:
        assert self.pca is not None
        tokens = self.pca(self.split_layers(features))
        if self.readout.join_layers == "width":
            tokens = tokens.transpose(0, 1)
        return replace(features, tokens=tokens.reshape(len(features.tokens), 1, -1))


def _list_templates(prompt: str | Sequence[str] | None) -> list[str]:
    if prompt is None or isinstance(prompt, str):
        return [prompt or ""]
    require(
        1 <= len(prompt) <= MAX_PROMPTS,
        f"a list of prompts must have 1 to {MAX_PROMPTS} entries; got {len(prompt)}",
    )
    require(all(isinstance(entry, str) for entry in prompt), f"each prompt must be a string; got {prompt!r}")
    return list(prompt)
