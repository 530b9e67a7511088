"""The paper's oracle encoders, which were trained on Minecraft: MineCLIP, VPT and STEVE-1."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torchvision.transforms.v2.functional import normalize

from pr2l.encoders.loading.source import ModelSource
from pr2l.encoders.loading.weights import WeightFile, WeightFilesMixin
from pr2l.encoders.remembering import RecurrentState, RememberingEncoder
from pr2l.errors import require
from pr2l.networks import mineclip, vpt
from pr2l.networks.prior import GoalPrior

_GOAL_CACHE_SIZE = 1024
# It is part of the key of derived features, so that those from an antialiased resize are not reused.
MINECLIP_RESIZE_DIGEST = {"pr2l.mineclip_resize": "2"}


def load_mineclip(weight_file: WeightFile) -> mineclip.MineCLIP:
    """Load a frozen MineCLIP, with the sizes that `weight_file` has."""

    def create_network(weights: Mapping[str, Tensor]) -> mineclip.MineCLIP:
        sizes = mineclip.MineCLIPSizes.from_weights(weights) if weights else mineclip.MineCLIPSizes()
        return mineclip.MineCLIP(sizes)

    return weight_file.build_network(
        create_network,
        sections=["state_dict"],
        strip_prefixes=["model.", "mineclip."],
        include_prefixes=("clip_model.", "temporal_encoder."),
    )


def load_prior(weight_file: WeightFile, width: int) -> GoalPrior:
    """Load the frozen decoder of STEVE-1's prior, which maps a text embedding to a goal of size `width`."""
    return weight_file.build_network(
        lambda _: GoalPrior(width), strip_prefixes=["prior."], include_prefixes=("decoder.",)
    )


def preprocess_mineclip_frames(frames: Tensor) -> Tensor:
    """Resize uint8 [batch, 3, height, width] frames as STEVE-1 does, and normalize them for MineCLIP."""
    pixels = vpt.resize_frames(frames, mineclip.FRAME_SIZE) / 255
    return normalize(pixels, mineclip.MEAN, mineclip.STD)


def tokenize_mineclip_text(tokenizer: Any, text: str) -> Tensor:
    """Return the token ids of `text`, truncated to MineCLIP's context length."""
    return torch.tensor(tokenizer(text, truncation=True, max_length=mineclip.TEXT_LENGTH).input_ids)


class MineCLIP(WeightFilesMixin, RememberingEncoder):
    """MineCLIP's video encoder, which returns one token for the last 16 frames.

    At the start of an episode, the first frame is repeated to fill the 16.

    Args:
        weights: The published `attn.pth` or `avg.pth`, as a path or as `owner/repository/file` on the
            Hugging Face Hub. `random` selects random weights.
    """

    def __init__(self, weights: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight_files = {"weights": WeightFile.find(weights)}
        self.source_digests |= MINECLIP_RESIZE_DIGEST

    def load(self) -> None:
        self.network = load_mineclip(self.weight_files["weights"]).to(self.device, self.dtype)

    def embed(self, frames: Tensor) -> Tensor:
        pixels = preprocess_mineclip_frames(frames.to(self.device))
        return self.network.clip_model.vision_model(pixels.to(self.dtype))

    def remember(
        self, embedded: Tensor, prompts: Sequence[str], states: Sequence[RecurrentState]
    ) -> tuple[Tensor, list[RecurrentState]]:
        clips = []
        for embedding, state in zip(embedded, states, strict=True):
            if state:
                clips.append(torch.cat([state["clip"][1:], embedding[None]]))
            else:
                clips.append(embedding.repeat(mineclip.CLIP_LENGTH, 1))
        return self.network.pool_frames(torch.stack(clips)), [{"clip": clip} for clip in clips]


class VPT(WeightFilesMixin, RememberingEncoder):
    """The VPT policy's last hidden state, which is the input of its action heads, as one token.

    Args:
        weights: A published `.weights` file, as a path or as `owner/repository/file` on the Hugging Face
            Hub. `random` selects random weights.
    """

    def __init__(self, weights: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight_files = {"weights": WeightFile.find(weights)}

    def _create_network(self, weights: Mapping[str, Tensor]) -> vpt.VPT:
        if weights:
            return vpt.VPT(vpt.VPTSizes.from_weights(weights))
        goal_size = mineclip.MineCLIPSizes.width if self.reads_prompt else 0
        return vpt.VPT(vpt.VPTSizes(goal_size=goal_size))

    def load(self) -> None:
        weight_file = self.weight_files["weights"]
        network = weight_file.build_network(
            self._create_network, strip_prefixes=["module.policy."], include_prefixes=("net.",)
        )
        self.network = network.to(self.device, self.dtype)
        has_goal_input = bool(self.network.sizes.goal_size)
        require(
            has_goal_input == self.reads_prompt,
            f"{type(self).__name__} cannot load {weight_file.name}, "
            f"which holds the weights of {'STEVE-1' if has_goal_input else 'VPT'}",
        )

    def embed(self, frames: Tensor) -> Tensor:
        resized_frames = vpt.resize_frames(frames.to(self.device), self.network.sizes.image_size)
        return self.network.embed_frames((resized_frames / 255).to(self.dtype))

    def _embed_goals(self, prompts: Sequence[str]) -> Tensor | None:
        """Return the [batch, 1, goal_size] goals of `prompts`, or None if the network takes no goal."""
        return None

    def remember(
        self, embedded: Tensor, prompts: Sequence[str], states: Sequence[RecurrentState]
    ) -> tuple[Tensor, list[RecurrentState]]:
        attention_states = [
            vpt.AttentionState(**state) if state else self.network.create_initial_state(1) for state in states
        ]
        batch_state = vpt.AttentionState(
            *(torch.cat(tensors) for tensors in zip(*attention_states, strict=True))
        )
        tokens, next_batch_state = self.network(embedded[:, None], batch_state, self._embed_goals(prompts))
        next_states = [
            {name: tensor[index, None] for name, tensor in next_batch_state._asdict().items()}
            for index in range(len(states))
        ]
        return tokens[:, 0], next_states


class Steve1(VPT):
    """The STEVE-1 policy's last hidden state as one token, with the prompt as the policy's text goal.

    Args:
        weights: STEVE-1's published policy weights, as a path or as `owner/repository/file` on the Hugging
            Face Hub. `random` selects random weights.
        prior: Weights of STEVE-1's prior, which maps a text embedding to a goal, in a form that `weights`
            accepts.
        mineclip: MineCLIP's `attn.pth`, which embeds the prompt, in a form that `weights` accepts.
        tokenizer: Name of CLIP's tokenizer on the Hugging Face Hub, or its directory.
        seed: Seed of the prior's latent vector, which is the same for all prompts.
    """

    reads_prompt = True

    def __init__(
        self,
        weights: str,
        prior: str,
        mineclip: str,
        tokenizer: str = "openai/clip-vit-base-patch16",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weights=weights, **kwargs)
        self.weight_files |= {"prior": WeightFile.find(prior), "mineclip": WeightFile.find(mineclip)}
        self._tokenizer_source = ModelSource.find(tokenizer, None)
        self._seed = seed

    def settings(self) -> dict[str, Any]:
        tokenizer_name = self._tokenizer_source.identity["model"]
        return super().settings() | {"tokenizer": tokenizer_name, "seed": self._seed}

    def get_pinned_arguments(self) -> dict[str, Any]:
        return super().get_pinned_arguments() | {"tokenizer": self._tokenizer_source.name}

    def load(self) -> None:
        super().load()
        self._tokenizer = self._tokenizer_source.load(transformers.AutoTokenizer)
        self._text_model = load_mineclip(self.weight_files["mineclip"]).clip_model.text_model
        self._prior = load_prior(self.weight_files["prior"], self.network.sizes.goal_size)
        self._get_cached_goal = functools.lru_cache(_GOAL_CACHE_SIZE)(self._compute_goal)

    def _compute_goal(self, prompt: str) -> Tensor:
        text_embedding = self._text_model(tokenize_mineclip_text(self._tokenizer, prompt))
        latent = torch.randn(len(text_embedding), generator=torch.Generator().manual_seed(self._seed))
        return self._prior(latent, text_embedding).to(self.device, self.dtype)

    def _embed_goals(self, prompts: Sequence[str]) -> Tensor:
        return torch.stack([self._get_cached_goal(prompt) for prompt in prompts])[:, None]
