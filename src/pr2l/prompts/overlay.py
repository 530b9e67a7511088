"""The config overlay with which `lightning fit` uses the result of `pr2l prompts`."""

from typing import Any

from pr2l.encoders import Readout
from pr2l.prompts.readout_search import ReadoutSearchResult
from pr2l.prompts.runner import Candidate, PromptRunner


def _create_readout_settings(result: ReadoutSearchResult) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the encoder's and the readout's settings for the parts of `result` that beat chance."""
    encoder_settings: dict[str, Any] = {}
    readout_settings: dict[str, Any] = {"keep": Readout().keep}
    if result.recommends_layers:
        layers, tokens = result.layers.choice
        encoder_settings["layers"] = list(layers)
        if "generated" not in tokens.keep:
            encoder_settings |= {"min_new_tokens": 0, "max_new_tokens": 0}
        readout_settings = {
            "keep": list(tokens.keep),
            "last_text_tokens": tokens.last_text_tokens,
            "join_layers": "width",
        }
    # The nulls replace a config's own values, which were chosen for another prompt.
    encoder_settings |= dict.fromkeys(("answers", "grounding_field", "grounding_heads"))
    if result.recommends_answers:
        encoder_settings["answers"] = result.answers
        readout_settings["keep"].append("answers")
    if result.heads and result.recommends_heads:
        encoder_settings["grounding_field"] = result.goal_field
        encoder_settings["grounding_heads"] = [list(head) for head in result.heads.heads]
        readout_settings["keep"].append("grounding")
    # The probes were scored without a PCA, which also cannot project answer or grounding tokens.
    return encoder_settings, readout_settings | {"pca_width": None}


def create_overlay(
    runner: PromptRunner, candidate: Candidate, result: ReadoutSearchResult | None
) -> dict[str, Any]:
    """Return an overlay with the prompt and answer length of `candidate`, and the recommended readout."""
    decoding = runner.vlm.with_answer_length(candidate.max_new_tokens).decoding
    encoder_arguments = {"min_new_tokens": decoding.min_new_tokens, "max_new_tokens": decoding.max_new_tokens}
    model_arguments: dict[str, Any] = {
        "prompt": runner.substitute_phrases(candidate),
        "encoder": {"init_args": encoder_arguments},
    }
    if result and (result.recommends_layers or result.recommends_answers or result.recommends_heads):
        encoder_settings, model_arguments["readout"] = _create_readout_settings(result)
        encoder_arguments |= encoder_settings
        if result.recommends_heads and result.goal_field in runner.phrases:
            # The grounding field must remain a field of the template.
            model_arguments |= {"prompt": candidate.template, "phrases": runner.phrases}
    return {"model": {"init_args": model_arguments}}
