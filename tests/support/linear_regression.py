"""A `Supervised` model and its data, for the line y = 3x - 1."""

from pathlib import Path

import torch
import yaml
from tensordict import TensorDict

from pr2l.algorithms import Supervised
from pr2l.data import Examples

# There are three updates in an epoch, and the last has one example.
REGRESSION_SETTINGS = {"epochs": 2, "batch_size": 10, "micro_batch_size": 3, "learning_rate": 0.2}


class LinePoints(Examples):
    def __init__(self, count: int = 21, **kwargs):
        super().__init__(**kwargs)
        self.count = count

    def examples(self, split):
        return torch.linspace(-1, 1, self.count if split == "train" else 5).tolist()

    def collate(self, examples):
        x = torch.tensor(examples)[:, None]
        return TensorDict(x=x, y=3 * x - 1, batch_size=[len(x)])


class LinearRegression(Supervised):
    def build(self, pretrained):
        return torch.nn.Linear(1, 1)

    def loss(self, batch):
        return {"loss": (self.network(batch["x"]) - batch["y"]).square().sum()}


def write_regression_config(**settings):
    config = {
        "model": {"class_path": f"{__name__}.LinearRegression", "init_args": REGRESSION_SETTINGS | settings},
        "data": {"class_path": f"{__name__}.LinePoints"},
        "trainer": {"accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
