"""The recurrent encoders MineCLIP, VPT and STEVE-1."""

import numpy as np
import pytest
import torch

from pr2l.encoders import VPT, EpisodeMemory, MineCLIP, Readout, Steve1
from pr2l.encoders.baselines.minecraft import preprocess_mineclip_frames
from pr2l.errors import InputError

FILE_NAMES = {
    MineCLIP: ["mineclip_attn.pth"],
    VPT: ["foundation-model-2x.weights"],
    Steve1: ["steve1.weights", "steve1_prior.pt", "mineclip_attn.pth", "tokenizer"],
}


def encode_tokens(encoder, frames, memories, prompt="fight"):
    return torch.stack([features.tokens for features in encoder.encode(frames, prompt, Readout(), memories)])


def compare_frames(tokens, other_tokens, atol):
    """Return, for each frame, whether its tokens are equal within `atol`."""
    return torch.isclose(tokens, other_tokens, atol=atol).flatten(1).all(dim=1).tolist()


@pytest.mark.parametrize("encoder_class", FILE_NAMES)
def test_features_depend_on_episode_history_but_not_on_batching(encoder_class, baselines, frames):
    paths = [str(baselines / name) for name in FILE_NAMES[encoder_class]]
    encoder = encoder_class(*paths, batch_size=4, dtype="float32")
    memory = EpisodeMemory()
    expected = torch.cat([encode_tokens(encoder, [frame], [memory]) for frame in frames])

    # The episode is the second row of each batch, next to an episode with the frames in reverse order.
    memories = [EpisodeMemory(), EpisodeMemory()]
    batches = zip(frames[::-1], frames, strict=True)
    parallel_tokens = torch.stack([encode_tokens(encoder, batch, memories)[1] for batch in batches])
    torch.testing.assert_close(parallel_tokens, expected, atol=1e-4, rtol=1e-4)

    single_call_tokens = encode_tokens(encoder, frames, [EpisodeMemory()] * 6)
    torch.testing.assert_close(single_call_tokens, expected, atol=1e-4, rtol=1e-4)

    # Without memories each frame starts an episode, and no cache returns its previous features.
    first_frame_tokens = encode_tokens(encoder, frames, memories=())
    assert compare_frames(first_frame_tokens, expected, atol=1e-4) == [True] + [False] * 5
    assert encoder.frames_encoded == encoder.frames_requested

    other_prompt_tokens = encode_tokens(encoder, frames, memories=(), prompt="milk")
    depends_on_prompt = not torch.equal(first_frame_tokens, other_prompt_tokens)
    assert depends_on_prompt == (encoder_class is Steve1)


def test_mineclip_token_depends_on_exactly_the_last_16_frames(baselines, frames):
    encoder = MineCLIP(str(baselines / "mineclip_attn.pth"), dtype="float32")
    later_frames = np.tile(frames[2:], (4, 1, 1, 1))
    tokens = encode_tokens(encoder, [frames[0], *later_frames], [EpisodeMemory()] * 17)
    other_tokens = encode_tokens(encoder, [frames[1], *later_frames], [EpisodeMemory()] * 17)
    assert compare_frames(tokens, other_tokens, atol=1e-5) == [False] * 16 + [True]


def test_mineclip_resizes_without_antialiasing():
    """STEVE-1 uses OpenCV's INTER_LINEAR, which at a quarter of the size averages each cell's central 2x2."""
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (1, 3, 640, 1024), generator=generator, dtype=torch.uint8)
    cells = frames.float().view(1, 3, 160, 4, 256, 4)
    expected = cells[:, :, :, 1:3, :, 1:3].mean(dim=(3, 5))
    mean = torch.tensor([0.3331, 0.3245, 0.3051]).view(3, 1, 1)
    std = torch.tensor([0.2439, 0.2493, 0.2873]).view(3, 1, 1)
    actual = (preprocess_mineclip_frames(frames) * std + mean) * 255
    torch.testing.assert_close(actual, expected, atol=0.501, rtol=0)


def test_vpt_error_names_weights_that_do_not_fit(baselines, frames):
    weights = torch.load(baselines / "foundation-model-2x.weights")
    del weights["net.lastlayer.norm.bias"]
    weights["net.more"] = torch.zeros(1)
    weights["net.final_ln.bias"] = torch.zeros(3)
    torch.save(weights, "modified.weights")
    message = (
        r"1 missing, such as \['net.lastlayer.norm.bias'\]; 1 unexpected, such as \['net.more'\]; "
        r"1 with a different shape, such as \['net.final_ln.bias'\]"
    )
    with pytest.raises(InputError, match=message):
        VPT("modified.weights")(frames)


def test_vpt_rejects_weights_of_steve1(baselines, frames):
    with pytest.raises(InputError, match=r"VPT cannot load .* holds the weights of STEVE-1"):
        VPT(str(baselines / "steve1.weights"))(frames)
