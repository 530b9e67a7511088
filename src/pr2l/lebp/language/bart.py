"""A BART whose encoder reads instructions and a room's objects, and whose decoder generates plan tokens."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from pr2l.envs.alfred.vocabulary import split_camel_case
from pr2l.lebp.language.grammar import END_ID, FIRST_OBJECT_ID, TOKENS

PriorMode = Literal["tokens", "sum"]


class PlanBart(nn.Module):
    """BART with the vocabulary of plans in its decoder.

    Each plan token's embedding is initialized to the mean embedding of its name's subwords, which preserves
    the pretrained model's ability to copy from its input.

    Args:
        bart: A `BartModel`.
        tokenize: A function from a text to its subword IDs.
        prior_mode: How the room's objects enter the encoder: as one token each, or summed into the first.
    """

    def __init__(self, bart: Any, tokenize: Callable[[str], list[int]], prior_mode: PriorMode) -> None:
        super().__init__()
        self.encoder = bart.encoder
        self.decoder = bart.decoder
        self._prior_mode = prior_mode
        subword_embeddings = self.encoder.embed_tokens.weight.detach()
        names = [split_camel_case(token.removesuffix("Object").removesuffix("Location")) for token in TOKENS]
        embeddings = torch.stack([subword_embeddings[tokenize(name)].mean(dim=0) for name in names])
        self.decoder.embed_tokens = nn.Embedding.from_pretrained(embeddings.clone(), freeze=False)
        self.objects = nn.Parameter(embeddings[FIRST_OBJECT_ID:].clone())
        self.tagger = nn.Parameter(embeddings.clone())
        self.bias = nn.Parameter(torch.zeros(len(TOKENS)))

    def encode_inputs(self, input_ids: Tensor, room_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's hidden states, those of the instructions first, and their attention mask.

        Args:
            input_ids: The [batch, tokens] subword IDs, which are negative at padding.
            room_mask: A [batch, object_types] mask of the object types in the room.
        """
        embeddings = self.encoder.embed_tokens(input_ids.clamp(min=0))
        attention_mask = input_ids >= 0
        if self._prior_mode == "sum":
            embeddings = self._add_room_to_first_token(embeddings, room_mask)
        else:
            embeddings, attention_mask = self._append_room_tokens(embeddings, attention_mask, room_mask)
        output = self.encoder(inputs_embeds=embeddings, attention_mask=attention_mask)
        return output.last_hidden_state, attention_mask

    def _add_room_to_first_token(self, embeddings: Tensor, room_mask: Tensor) -> Tensor:
        type_count = room_mask.sum(dim=1, keepdim=True).clamp(min=1)
        room_embedding = room_mask.float() @ self.objects / type_count.sqrt()
        return torch.cat([embeddings[:, :1] + room_embedding[:, None], embeddings[:, 1:]], dim=1)

    def _append_room_tokens(
        self, embeddings: Tensor, attention_mask: Tensor, room_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        sequences = [
            torch.cat([sequence[is_valid], self.objects[is_in_room]])
            for sequence, is_valid, is_in_room in zip(embeddings, attention_mask, room_mask, strict=True)
        ]
        padded = pad_sequence(sequences, batch_first=True)
        lengths = attention_mask.sum(dim=1) + room_mask.sum(dim=1)
        return padded, torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]

    def compute_tag_logits(self, encoder_states: Tensor) -> Tensor:
        """Return logits over the plan tokens for each input token."""
        return (encoder_states @ self.tagger.T).float()

    def compute_next_token_logits(
        self, decoder_input_ids: Tensor, encoder_states: Tensor, attention_mask: Tensor, cache: Any = None
    ) -> Tensor:
        """Return the logits of the token after each of `decoder_input_ids`, which start with `END_ID`."""
        # The arguments are positional, because transformers has renamed the cache parameter.
        arguments = (decoder_input_ids.clamp(min=END_ID), None, encoder_states, attention_mask, cache)
        decoder_states = self.decoder(*arguments, use_cache=cache is not None).last_hidden_state
        return (decoder_states @ self.decoder.embed_tokens.weight.T).float() + self.bias
