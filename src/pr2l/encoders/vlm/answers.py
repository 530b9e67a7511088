"""The probabilities that a language model gives to a list of possible answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from pr2l.encoders.vlm.decode_state import DecodeState
from pr2l.errors import require

_MAX_ANSWER_TOKENS = 256


@dataclass(frozen=True)
class AnswerSet:
    """Possible answers, with the tokens in which the model would generate each of them."""

    texts: tuple[str, ...]  # without surrounding whitespace
    token_ids: tuple[tuple[int, ...], ...]

    @classmethod
    def from_texts(cls, answers: Sequence[str], tokenizer: Any, context: str) -> Self:
        """Validate `answers`, and tokenize each as the continuation of the text `context`.

        An answer gets a leading space exactly if `context` ends in another character than whitespace.
        SmolVLM generates " Yes" after "Assistant:", but Qwen generates "Yes" after a newline.
        """
        require(
            isinstance(answers, Sequence)
            and not isinstance(answers, str)
            and len(answers) >= 2
            and all(isinstance(answer, str) and answer.strip() for answer in answers),
            f"answers must be a list of at least two non-empty strings; got {answers!r}",
        )
        texts = tuple(answer.strip() for answer in answers)
        token_ids = tuple(_tokenize_answer(text, tokenizer, context) for text in texts)
        require(len(set(token_ids)) == len(texts), f"answers has entries with the same tokens: {answers!r}")
        return cls(texts, token_ids)

    def compute_probabilities(self, state: DecodeState) -> Tensor:
        """Return float32 [batch, answers] probabilities, normalized over the answers.

        `state` can still generate afterwards.
        """
        first_log_probs = state.logits.float().log_softmax(dim=1)
        answer_log_probs = []
        for first_id, *later_ids in self.token_ids:
            log_probs = first_log_probs[:, first_id]
            branch = state.fork_state() if later_ids else state
            for input_id, next_id in zip([first_id, *later_ids], later_ids, strict=False):
                branch.decode_step(torch.full_like(log_probs, input_id, dtype=torch.long))
                log_probs = log_probs + branch.logits.float().log_softmax(dim=1)[:, next_id]
            answer_log_probs.append(log_probs)
        return torch.stack(answer_log_probs, dim=1).softmax(dim=1)


def _tokenize_answer(text: str, tokenizer: Any, context: str) -> tuple[int, ...]:
    """Tokenize `text` with its context, because SentencePiece prefixes a separate text with a space."""
    separator = " " if context[-1:].strip() else ""
    context_ids, all_ids = tokenizer(
        [context, context + separator + text], add_special_tokens=False, verbose=False
    ).input_ids
    answer_ids = tuple(all_ids[len(context_ids) :])
    require(
        answer_ids and all_ids[: len(context_ids)] == context_ids,
        f"the tokenizer merges the answer {text!r} with the end of the chat template",
    )
    require(
        len(answer_ids) <= _MAX_ANSWER_TOKENS,
        f"an answer may have {_MAX_ANSWER_TOKENS} tokens at most; got {len(answer_ids):,}",
    )
    require(
        tokenizer.unk_token_id not in answer_ids,
        f"the answer {text!r} has characters that are not in the tokenizer's vocabulary",
    )
    return answer_ids
