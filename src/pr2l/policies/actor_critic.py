"""A policy that feeds a summary of each frame and the non-visual inputs to an actor and a critic."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from pr2l.errors import require_between
from pr2l.policies.base import MAX_WIDTH, PolicyOutput
from pr2l.policies.heads import HeadedPolicy
from pr2l.policies.inputs import PolicyShape
from pr2l.policies.lstm import ResettableLSTM


class ActorCritic(HeadedPolicy):
    """An actor and a critic that read one summary vector per frame. A subclass implements `summarise`.

    Args:
        summary_size: Size of the vector that summarizes the tokens of a frame.
        extras_size: Size of a linear embedding of the non-visual inputs. With 0 they are used unchanged.
        hidden_sizes: Sizes of the hidden layers of the actor head and of the critic head.
        lstm_size: Hidden size of an LSTM between the summary and the heads. With 0 there is no LSTM.
        lstm_layers: Number of LSTM layers.
    """

    accepts_several_images = True
    # Whether `summarise` returns one summary for all images of an observation, whose rows are consecutive.
    # Otherwise each image has its own summary, and the heads read their concatenation.
    joins_images: ClassVar[bool] = False

    def __init__(
        self,
        shape: PolicyShape,
        summary_size: int = 128,
        extras_size: int = 0,
        hidden_sizes: Sequence[int] = (128,),
        lstm_size: int = 0,
        lstm_layers: int = 1,
    ) -> None:
        super().__init__(shape)
        require_between(1, MAX_WIDTH, summary_size=summary_size)
        require_between(0, MAX_WIDTH, lstm_size=lstm_size, extras_size=extras_size)
        require_between(1, 16, lstm_layers=lstm_layers)
        self.summary_size = summary_size
        self._visual_size = summary_size if self.joins_images else summary_size * shape.images
        embeds_extras = extras_size > 0 and shape.extras > 0
        self.extras = nn.Linear(shape.extras, extras_size) if embeds_extras else nn.Identity()
        feature_size = self._visual_size + (extras_size if embeds_extras else shape.extras)
        # Checkpoints store the LSTM's weights under this attribute name.
        self.memory = ResettableLSTM(feature_size, lstm_size, lstm_layers) if lstm_size else None
        self.add_heads(shape, lstm_size or feature_size, hidden_sizes)

    @abstractmethod
    def summarise(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return the [frames, summary_size] summaries of a batch of frames.

        Args:
            tokens: The [frames, tokens, width] features, in any dtype.
            mask: A [frames, tokens] mask that is False at padding.
        """

    @property
    def recurrent_state_size(self) -> int:
        return self.memory.state_size if self.memory else 0

    def forward(self, inputs: TensorDict, recurrent_state: Tensor) -> PolicyOutput:
        inputs = inputs.to(self.device)
        recurrent_state = recurrent_state.to(self.device)
        frame_index = inputs["frame_index"]
        summaries = self.summarise(inputs["tokens"], inputs["mask"]).float()
        summaries = summaries.reshape(-1, self._visual_size)
        # The remaining layers are small, and probability ratios and value targets need float32.
        with torch.autocast(self.device.type, enabled=False):
            summaries = summaries.index_select(0, frame_index.flatten()).unflatten(0, frame_index.shape)
            features = torch.cat([summaries, self.extras(inputs["extras"])], dim=-1)
            if self.memory:
                features, recurrent_state = self.memory(features, inputs["episode_start"], recurrent_state)
            return self.apply_heads(features, recurrent_state)
