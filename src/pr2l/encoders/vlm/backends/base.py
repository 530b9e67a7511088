"""The base class of the backends, which run one VLM architecture each."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from pr2l.encoders.encoding import Features, Group
from pr2l.encoders.vlm.answers import AnswerSet
from pr2l.encoders.vlm.attention import QueryTokens
from pr2l.encoders.vlm.chat_templates import render_chat
from pr2l.encoders.vlm.decode_state import CausalDecodeState, DecodeState
from pr2l.encoders.vlm.decoding import Decoding
from pr2l.encoders.vlm.generation import generate_states
from pr2l.encoders.vlm.grounding import GroundingRequest
from pr2l.encoders.vlm.layer_selection import LayerSelection
from pr2l.encoders.vlm.optimized.cuda_graphs import GraphRunner
from pr2l.encoders.vlm.optimized.resizing import enable_device_resize
from pr2l.encoders.vlm.tower_cache import TowerCache
from pr2l.errors import InputError, require

ModelInputs = dict[str, Tensor]
# The rows and columns of a frame's image tokens, or None if they do not form a grid.
Grid = tuple[int, int] | None

log = logging.getLogger(__name__)


class PrefillOutput(NamedTuple):
    """The result of the language model's forward pass over the images and prompts of a batch."""

    decode_state: DecodeState
    groups: Tensor  # [batch, tokens], on the CPU: the `Group` of each of `decode_state.input_states`
    grid: Grid


class BatchOutput(NamedTuple):
    """All outputs for a batch of frames and prompts. Those that were not requested are None."""

    features: list[Features]
    answer_probabilities: Tensor | None  # float32 [batch, answers]
    grounding_maps: Tensor | None  # float32 [batch, heads, rows, columns]


class VLMBackend:
    """Runs a loaded model and its processor.

    This class supports a decoder-only VLM whose processor inserts image placeholders among the text tokens.
    """

    default_preprocessing: ClassVar[dict[str, Any]] = {}
    # The name of the image processor's resize method. With None, frames are preprocessed on the CPU.
    resize_method: ClassVar[str | None] = "resize"
    # If false, the language model generates with a config derived from its own, not with the published file.
    reads_generation_config_file: ClassVar[bool] = True
    # Whether the language model's image tokens are the cells of a grid, unless the image is split into tiles.
    has_image_grid: ClassVar[bool] = True
    has_language_model = True
    enable_thinking: bool | None = False
    # If true, transformers' `generate` runs on each frame, so the language model must stay intact.
    uses_transformers_generate = False

    def __init__(
        self,
        model: Any,
        processor: Any,
        preprocessing: dict[str, Any],
        device: torch.device,
        tower_cache: TowerCache,
        graph_runner: GraphRunner,
    ) -> None:
        self.model = model
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.device = device
        self.preprocessing = self.default_preprocessing | preprocessing
        self.tower_cache = tower_cache
        self.graph_runner = graph_runner
        # Some configs have a pad id that is not in the vocabulary (InstructBLIP-Vicuna: -1). Padding is
        # masked, so any valid token works.
        pad_id = self.tokenizer.pad_token_id
        if pad_id is None or not 0 <= pad_id < len(model.get_input_embeddings().weight):
            self.tokenizer.pad_token = self.tokenizer.eos_token

    @property
    def generation_config(self) -> Any:
        return self.model.generation_config

    @classmethod
    def check_prompt(cls, processor: Any, config: Any, prompt: str) -> None:
        """Raise an `InputError` if the model does not accept `prompt`."""
        for owner in (processor, processor.tokenizer):
            for attribute in ("image_token", "video_token", "audio_token"):
                if placeholder := getattr(owner, attribute, None):
                    require(
                        str(placeholder) not in prompt,
                        f"remove {placeholder} from the prompt: the encoder inserts the frame itself",
                    )

    def optimize_model(self, vision_tokens: int | None, use_compile: bool) -> None:
        """Install the fast paths. The model must already be on its device.

        Args:
            vision_tokens: Number of tokens to which the tower's patches are merged, or None for no merging.
            use_compile: Whether the fast paths use `torch.compile`.
        """
        if self.resize_method:
            self.processor.image_processor = enable_device_resize(
                self.processor.image_processor, self.resize_method
            )

    def configure_drafts(self, draft_answers: bool | None) -> None:
        """Apply that setting of `PromptedVLM`, after all other changes to the model."""
        if draft_answers:
            log.info("draft_answers has no effect, because this model does not run with fast decoding.")

    def drop_language_model(self) -> None:
        """Free the layers that `compute_tower_tokens` does not need."""
        self.has_language_model = False
        self._delete_language_modules()

    def _delete_language_modules(self) -> None:
        self.model.get_decoder().layers = nn.ModuleList()

    def release_memory(self) -> None:
        """Free the buffers that are kept between batches only for speed."""
        self.graph_runner.clear()

    def generate(
        self,
        frames: Tensor,
        prompts: Sequence[str],
        state_indices: tuple[int, ...],
        decoding: Decoding,
        answer_set: AnswerSet | None = None,
        grounding: GroundingRequest | None = None,
    ) -> BatchOutput:
        """Generate an answer for each frame, and return the hidden states of its input and its answer.

        Args:
            frames: uint8 [batch, 3, height, width] frames.
            prompts: The prompt of each frame.
            state_indices: Indices into transformers' `hidden_states` of the layers to return.
            decoding: The settings of generation.
            answer_set: The answers whose probabilities are also returned.
            grounding: The grounding maps that are also returned.
        """
        if self.uses_transformers_generate and decoding.max_new_tokens:
            features = [
                self._generate_with_transformers(frame, prompt, state_indices, decoding)
                for frame, prompt in zip(frames, prompts, strict=True)
            ]
            if not answer_set and not grounding:
                return BatchOutput(features, None, None)
            no_decoding = replace(decoding, min_new_tokens=0, max_new_tokens=0)
            output = self.generate(frames, prompts, state_indices, no_decoding, answer_set, grounding)
            return output._replace(features=features)

        selection = LayerSelection(
            state_indices,
            attention_layers=grounding.attention_layers if grounding else (),
            needs_logits=bool(decoding.max_new_tokens or answer_set),
        )
        prefill_output = self.prefill(frames, prompts, selection, decoding, grounding)
        decode_state, groups, grid = prefill_output
        if decode_state.input_states.shape[:3] != (*groups.shape, len(state_indices)):
            raise RuntimeError(
                f"the model returned states of shape {list(decode_state.input_states.shape)} "
                f"for {groups.shape[1]} tokens and {len(state_indices)} layers"
            )
        maps = None
        if grounding:
            assert decode_state.input_attention is not None
            maps = grounding.extract_maps(decode_state.input_attention, groups, grid)
        probabilities = answer_set.compute_probabilities(decode_state) if answer_set else None
        answers, answer_states = self.generate_answers(decode_state, prompts, decoding)
        features = self._assemble_features(prefill_output, answers, answer_states)
        return BatchOutput(features, probabilities, maps)

    def generate_answers(
        self, decode_state: DecodeState, prompts: Sequence[str], decoding: Decoding
    ) -> tuple[list[list[int]], Tensor]:
        """Continue the `decode_state` of `prefill`. The result is that of `Decoding.generate_answers`."""
        return decoding.generate_answers(decode_state, self.generation_config)

    def _assemble_features(
        self, prefill_output: PrefillOutput, answers: list[list[int]], answer_states: Tensor
    ) -> list[Features]:
        """Concatenate each frame's input states and answer states, without their padding."""
        decode_state, groups, grid = prefill_output
        valid_mask = groups != Group.PADDING
        starts = valid_mask.byte().argmax(dim=1).tolist()
        lengths = valid_mask.sum(dim=1).tolist()
        text_by_answer = {answer: self._decode_answer(answer) for answer in set(map(tuple, answers))}
        batch_features = []
        for index, (answer, start, length) in enumerate(zip(answers, starts, lengths, strict=True)):
            input_span = slice(start, start + length)
            generated_count = max(len(answer) - 1, 0)
            states = torch.cat(
                [decode_state.input_states[index, input_span], answer_states[index, :generated_count]]
            )
            frame_groups = _append_generated_groups(groups[index, input_span], generated_count)
            batch_features.append(Features(states, frame_groups, text_by_answer[tuple(answer)], grid))
        return batch_features

    def _generate_with_transformers(
        self, frame: Tensor, prompt: str, state_indices: tuple[int, ...], decoding: Decoding
    ) -> Features:
        inputs = self.prepare_inputs(frame[None], [prompt])
        states, answer = generate_states(self.model, inputs, state_indices, decoding)
        groups = _append_generated_groups(self.compute_groups(inputs)[0], len(answer) - 1)
        grid = self.compute_grid(inputs, int((groups == Group.IMAGE).sum()))
        return Features(states, groups, self._decode_answer(answer), grid)

    def _decode_answer(self, token_ids: Sequence[int]) -> str:
        """Return the text before the tokenizer's EOS, at which some published configs do not stop."""
        text_ids = list(takewhile(lambda token_id: token_id != self.tokenizer.eos_token_id, token_ids))
        return self.tokenizer.decode(text_ids, skip_special_tokens=True).strip()

    def prefill(
        self,
        frames: Tensor,
        prompts: Sequence[str],
        selection: LayerSelection,
        decoding: Decoding,
        grounding: GroundingRequest | None,
    ) -> PrefillOutput:
        """Run the model on `frames` and `prompts`, and keep the outputs that `selection` names."""
        inputs = self.prepare_inputs(frames, prompts)
        groups = self.compute_groups(inputs)
        input_ids = inputs["input_ids"]
        query_tokens = None
        if grounding:
            query_tokens = QueryTokens.from_indices(
                grounding.find_query_indices(input_ids, groups), self.device
            )
        with self.use_tower_cache(frames):
            decode_state = CausalDecodeState(self.model, inputs, input_ids, selection, query_tokens)
        grid = self.compute_grid(inputs, int((groups[0] == Group.IMAGE).sum()))
        return PrefillOutput(decode_state, groups, grid)

    @classmethod
    def render_input(cls, processor: Any, prompt: str, enable_thinking: bool | None) -> str:
        """Return the model's input text for one frame and `prompt`. It does not need the weights."""
        if not processor.chat_template:
            return processor.image_token + prompt
        return render_chat(processor, prompt, enable_thinking)

    def render_prompt(self, prompt: str) -> str:
        """Return `render_input` for this backend's processor and thinking mode."""
        return self.render_input(self.processor, prompt, self.enable_thinking)

    def prepare_inputs(self, frames: Tensor, prompts: Sequence[str]) -> ModelInputs:
        """Run the processor, and return the model's inputs, padded on the left."""
        text_by_prompt = {prompt: self.render_prompt(prompt) for prompt in set(prompts)}
        texts = [text_by_prompt[prompt] for prompt in prompts]
        has_bos_token = bool(self.tokenizer.bos_token) and texts[0].startswith(self.tokenizer.bos_token)
        if self.resize_method:
            frames = frames.to(self.device)
        inputs = self.processor(
            images=[[frame] for frame in frames],
            text=texts,
            padding=True,
            padding_side="left",
            add_special_tokens=not has_bos_token,
            input_data_format="channels_first",
            return_tensors="pt",
            **self.preprocessing,
        )
        return dict(inputs.to(device=self.device, dtype=self.model.dtype))

    def compute_groups(self, inputs: ModelInputs) -> Tensor:
        """Return the `Group` of each hidden state that `prefill` computes, as [batch, tokens] on the CPU."""
        is_image = inputs["input_ids"] == self.model.config.image_token_id
        groups = torch.where(is_image, Group.IMAGE, Group.PROMPT)
        groups = groups.where(inputs["attention_mask"].bool(), Group.PADDING)
        return groups.to("cpu", torch.uint8)

    def compute_grid(self, inputs: ModelInputs, image_token_count: int) -> Grid:
        """Return the grid of one frame's image tokens. All frames of a batch have the same size."""
        return None

    @classmethod
    def compute_grid_extent(
        cls, processor: Any, preprocessing: dict[str, Any], frame_size: tuple[int, int]
    ) -> tuple[float, float]:
        """Return the height and width that the grid covers around a frame's center, relative to the frame's.

        A value is below 1 if the processor crops the frame, and above 1 if it pads the frame.
        """
        return 1.0, 1.0

    def use_tower_cache(self, frames: Tensor) -> AbstractContextManager[None]:
        """Return a context in which the model's vision tower runs only on the uncached `frames`."""
        tower = self.model.get_encoder(modality="image")
        return patch_attribute(tower, "forward", self.tower_cache.wrap_forward(tower.forward, frames))

    def compute_tower_tokens(self, frames: Tensor) -> tuple[Tensor, Grid]:
        """Return the vision tower's [batch, tokens, width] output, and its grid."""
        raise InputError(f"VisionTower does not support the model type {self.model.config.model_type!r}")


def _append_generated_groups(groups: Tensor, count: int) -> Tensor:
    return nn.functional.pad(groups, (0, count), value=Group.GENERATED)


@contextmanager
def patch_attribute(target: Any, name: str, value: Any) -> Iterator[None]:
    """Set the attribute `name` of `target` to `value` for the duration of the context."""
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


def infer_square_grid(token_count: int) -> Grid:
    """Return the square grid of `token_count` tokens, the first of which may be a class token."""
    side = math.isqrt(token_count)
    return (side, side) if token_count - side * side <= 1 else None
