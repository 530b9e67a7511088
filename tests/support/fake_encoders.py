"""Encoders without weights, whose output a test can predict."""

import torch

from pr2l.encoders import Encoder, Features, RememberingEncoder
from tests.support.fake_envs import COLOR_NAMES


class ChannelEncoder(Encoder):
    """Returns one token, [x, 1 - x], where x is the center pixel's channel that the prompt names."""

    reads_prompt = True

    def settings(self):
        return {}

    def check_answers(self, answers):
        assert len(answers) == 2

    def score_answers(self, frames, prompts, answers):
        return torch.cat([features.tokens[:, 0] for features in self.encode(frames, prompts)])

    def forward(self, frames, prompts):
        _, _, height, width = frames.shape
        channel_indices = [COLOR_NAMES.index(prompt) for prompt in prompts]
        values = frames[range(len(frames)), channel_indices, height // 2, width // 2] / 255
        return [Features.of_image(torch.tensor([[value, 1 - value]])) for value in values.tolist()]


class FrameCountingEncoder(RememberingEncoder):
    """Returns one token, whose value is the number of frames in the episode so far."""

    def settings(self):
        return {}

    def embed(self, frames):
        return frames

    def remember(self, embedded, prompts, states):
        counts = torch.stack([state.get("count", torch.zeros(1, device=self.device)) + 1 for state in states])
        return counts, [{"count": count} for count in counts]
