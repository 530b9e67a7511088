"""Comparisons of a `PromptedVLM` with a `ReferenceVLM`."""

import torch

from pr2l.encoders import Group, PromptedVLM
from tests.support.encoder_reference import compute_relative_error

# One prompt for each frame of the `frames` fixture. They differ in length, one is empty, and one repeats.
PROMPTS = ["Is a cow here?", "", "What do you see, and why is it there?", "Hi", "Is a cow here?", "Name it."]
TOLERANCE = 1e-4


def create_float32_vlm(model, **options):
    """Return a `PromptedVLM` in float32, which is not the default dtype on a GPU."""
    return PromptedVLM(str(model), dtype="float32", **options)


def assert_states_match(actual, expected):
    error = compute_relative_error(actual, expected.cpu())
    assert error < TOLERANCE, f"the relative error is {error:.2g}"


def assert_probabilities_match(actual, expected):
    """Compare log-probabilities, so that an error in an improbable answer is also detected."""
    torch.testing.assert_close(actual.cpu().log(), expected.log(), atol=TOLERANCE, rtol=0)


def assert_maps_match(actual, expected):
    """Compare attention weights, with a tolerance that is relative to the largest of them."""
    assert expected.max() > 0, "the expected maps are empty"
    torch.testing.assert_close(actual.cpu(), expected, atol=TOLERANCE * float(expected.max()), rtol=0)


def assert_encoding_matches(encoding, reference, expected_outputs):
    """Compare each row of `encoding` with an output of `reference.generate`."""
    expected_texts = [reference.decode_answer(answer) for _, answer in expected_outputs]
    assert encoding.text == expected_texts, f"expected {expected_texts}, got {encoding.text}"
    for index, (states, answer) in enumerate(expected_outputs):
        assert_states_match(encoding.tokens[index, encoding.mask[index]], states)
        generated_count = (encoding.groups[index] == Group.GENERATED).sum()
        assert generated_count == len(answer) - 1, f"{generated_count} states for {len(answer)} tokens"
    assert not encoding.tokens[~encoding.mask].any(), "the padding is not zero"


def assert_matches_generate(encoder, reference, frames, prompts=PROMPTS[:3], **generate_options):
    """Encode one of the first `frames` per prompt as a batch, and compare with `generate` on each frame.

    `generate` gets the encoder's layer count, seed and maximum length. Returns the batch's encoding.
    """
    frames = frames[: len(prompts)]
    expected_outputs = reference.generate_each(
        frames,
        prompts,
        seed=encoder.decoding.seed,
        layers=encoder.layers,
        max_new_tokens=encoder.decoding.max_new_tokens,
        **generate_options,
    )
    encoding = encoder(frames, prompts)
    assert_encoding_matches(encoding, reference, expected_outputs)
    return encoding
