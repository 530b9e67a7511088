"""The backend of InstructBLIP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pr2l.encoders.encoding import Group
from pr2l.encoders.vlm.attention import QueryTokens
from pr2l.encoders.vlm.backends.base import Grid, ModelInputs
from pr2l.encoders.vlm.backends.split import SplitBackend, expand_to_batch
from pr2l.encoders.vlm.backends.vit import ViTBackend
from pr2l.encoders.vlm.decode_state import DecodeState, Seq2SeqDecodeState
from pr2l.encoders.vlm.layer_selection import LayerSelection
from pr2l.errors import require


class InstructBlip(SplitBackend, ViTBackend):
    """InstructBLIP with Vicuna or Flan-T5, whose image tokens are prompt-dependent Q-Former queries."""

    image_tokens_depend_on_prompt = True
    has_image_grid = False
    reads_generation_config_file = False

    @classmethod
    def check_prompt(cls, processor: Any, config: Any, prompt: str) -> None:
        super().check_prompt(processor, config, prompt)
        token_count = len(processor.qformer_tokenizer(prompt, verbose=False).input_ids)
        limit = config.qformer_config.max_position_embeddings
        require(
            token_count <= limit,
            f"InstructBLIP's Q-Former accepts {limit} tokens at most, but the prompt has {token_count:,}",
        )

    @property
    def tower(self) -> Any:
        return self.model.vision_model

    @property
    def language_model(self) -> Any:
        return self.model.language_model

    @property
    def generation_config(self) -> Any:
        return self.language_model.generation_config

    @property
    def _is_seq2seq(self) -> bool:
        return self.language_model.config.is_encoder_decoder

    @classmethod
    def render_input(cls, processor: Any, prompt: str, enable_thinking: bool | None) -> str:
        return prompt

    def compute_groups(self, inputs: ModelInputs) -> Tensor:
        groups = super().compute_groups(inputs)
        if self._is_seq2seq:
            # The decoder's start token counts as part of the prompt.
            return nn.functional.pad(groups, (0, 1), value=Group.PROMPT)
        return groups

    def compute_grid(self, inputs: ModelInputs, image_token_count: int) -> Grid:
        return None

    def encode_images(self, frames: Tensor) -> Tensor:
        return self.tower(self.preprocess_frames(frames)).last_hidden_state

    def compute_queries(
        self, vision_features: Tensor, frame_indices: list[int], prompts: Sequence[str]
    ) -> Tensor:
        """Return the Q-Former's [batch, queries, width] output. See `compute_image_tokens`."""
        index_by_prompt = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        # Padding on the left would shift the Q-Former's positions.
        tokenized = self.processor.qformer_tokenizer(
            list(index_by_prompt), padding=True, padding_side="right", return_tensors="pt"
        )
        prompt_indices = [index_by_prompt[prompt] for prompt in prompts]
        input_ids = tokenized["input_ids"][prompt_indices].to(self.device, non_blocking=True)
        attention_mask = tokenized["attention_mask"][prompt_indices].to(self.device, non_blocking=True)
        batch_features = expand_to_batch(vision_features, frame_indices)
        (queries,) = self.graph_runner(self._run_qformer, batch_features, input_ids, attention_mask)
        return queries

    def _run_qformer(
        self, vision_features: Tensor, input_ids: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor]:
        qformer = self.model.qformer
        query_count = self.model.config.num_query_tokens
        query_embeddings = self.model.query_tokens.expand(len(input_ids), -1, -1)
        embeddings = qformer.embeddings(input_ids=input_ids, query_embeds=query_embeddings)
        # The Q-Former's own `forward` would read the mask on the host, which a CUDA graph cannot capture.
        is_padding = nn.functional.pad(attention_mask == 0, (query_count, 0))[:, None, None]
        bias = torch.zeros_like(is_padding, dtype=embeddings.dtype).masked_fill_(is_padding, -torch.inf)
        output = qformer.encoder(
            embeddings, attention_mask=bias, encoder_hidden_states=vision_features, query_length=query_count
        )
        return (output.last_hidden_state[:, :query_count],)

    def compute_image_tokens(
        self, vision_features: Tensor, frame_indices: list[int], prompts: Sequence[str]
    ) -> Tensor:
        return self.model.language_projection(self.compute_queries(vision_features, frame_indices, prompts))

    def create_decode_state(
        self,
        embeddings: Tensor,
        inputs: ModelInputs,
        selection: LayerSelection,
        query_tokens: QueryTokens | None,
    ) -> DecodeState:
        if self._is_seq2seq:
            return Seq2SeqDecodeState(self.language_model, embeddings, inputs["attention_mask"], selection)
        return super().create_decode_state(embeddings, inputs, selection, query_tokens)

    def _delete_language_modules(self) -> None:
        del self.model.language_model
