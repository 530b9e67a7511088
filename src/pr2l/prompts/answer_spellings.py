"""Selects the spelling of yes and no with which a VLM starts an answer."""

import logging

import numpy as np

from pr2l.encoders import PromptedVLM
from pr2l.errors import InputError

_SPELLINGS = (("Yes", "No"), ("yes", "no"))
_QUESTION = "Is there an object in this image?"

log = logging.getLogger(__name__)


def select_answer_spelling(vlm: PromptedVLM, frame: np.ndarray) -> list[str] | None:
    """Return the [yes, no] spelling with the highest total probability for a fixed question about `frame`.

    Return None if `vlm` cannot score answers, for example because it starts with a thinking block.
    """
    answers = [answer for spelling in _SPELLINGS for answer in spelling]
    vlm.ensure_loaded()
    try:
        probabilities = vlm.score_answers([frame], [_QUESTION], answers).view(len(_SPELLINGS), 2)
    except InputError as error:
        log.info("Prompts are ranked by accuracy instead of AUROC, because %s.", error)
        return None
    return list(_SPELLINGS[int(probabilities.sum(dim=1).argmax())])
