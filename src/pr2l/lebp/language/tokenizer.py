"""Converts instruction examples to batches of tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pr2l.envs.alfred.vocabulary import OBJECT_TYPES
from pr2l.errors import require
from pr2l.lebp.language import grammar
from pr2l.lebp.language.instructions import InstructionExample
from pr2l.lebp.language.plans import ALL_OBJECT_TYPES

# The default `ignore_index` of `cross_entropy`.
PADDING_ID = -100
_NO_TAG = [PADDING_ID, PADDING_ID]


def _pad_rows(rows: Iterable[Any], padding_value: int = PADDING_ID) -> Tensor:
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=padding_value)


class InstructionTokenizer:
    """Tokenizes instructions without sentence separators, which would reveal the number of steps.

    Args:
        tokenizer_json: The serialized `tokenizers.Tokenizer`.
        max_positions: The encoder's maximum input length, which includes the tokens of the room's objects.
    """

    def __init__(self, tokenizer_json: str, max_positions: int) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._start_id, self._end_id = self._tokenizer.encode("").ids
        self._max_length = max_positions - len(OBJECT_TYPES)

    def encode_text(self, text: str) -> list[int]:
        """Return the subword IDs of `text` in lower case, with one space before each word."""
        normalized = " ".join(["", *text.lower().split()])
        return self._tokenizer.encode(normalized, add_special_tokens=False).ids

    def _encode_example(self, example: InstructionExample) -> tuple[list[int], list[list[int]]]:
        """Return the subword IDs and, for each, the (verb, target) IDs of its sentence's step."""
        input_ids = [self._start_id]
        tags = [_NO_TAG]
        for index, sentence in enumerate(example.sentences):
            sentence_ids = self.encode_text(sentence)
            has_step = index < len(example.sentence_steps)
            tag = grammar.encode_step(example.sentence_steps[index]) if has_step else _NO_TAG
            input_ids += sentence_ids
            tags += [tag] * len(sentence_ids)
        require(
            len(input_ids) < self._max_length,
            f"the instructions have {len(input_ids):,} tokens, and the model reads at most "
            f"{self._max_length - 1:,}",
        )
        return [*input_ids, self._end_id], [*tags, _NO_TAG]

    def encode_batch(self, examples: Sequence[InstructionExample]) -> TensorDict:
        """Return the padded inputs and labels of `examples`."""
        input_ids, tags = zip(*map(self._encode_example, examples), strict=True)
        plan_ids = [grammar.encode_plan(example.plan) for example in examples]
        token_masks = [
            grammar.compute_token_masks(token_ids, example.room_types or ALL_OBJECT_TYPES)
            for token_ids, example in zip(plan_ids, examples, strict=True)
        ]
        room_masks = [
            [object_type in (example.room_types or ()) for object_type in OBJECT_TYPES]
            for example in examples
        ]
        # The digests of examples, which checkpoints and results store, depend on these keys.
        return TensorDict(
            words=_pad_rows(input_ids),  # [batch, tokens]
            tags=_pad_rows(tags),  # [batch, tokens, 2]
            room=np.array(room_masks),  # [batch, object_types]
            plan=_pad_rows(plan_ids),  # [batch, positions]
            choices=_pad_rows(token_masks, True),  # [batch, positions, plan tokens], what the grammar allows
            baseline=_pad_rows(grammar.encode_plan(example.baseline_plan) for example in examples),
        )
