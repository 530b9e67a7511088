"""Several ranks train the same weights as one, whichever parameters each of them uses in a step."""

from pathlib import Path

import torch
import yaml
from torch import nn

from pr2l.algorithms import PPO
from tests.support import runs
from tests.support.callbacks import build_callback_option, load_rank_record


class PPOWithAuxiliaryModule(PPO):
    """Trains a module outside the policy. Only one rank uses `rare_weight`, and none `unused_weight`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.return_offset = nn.Parameter(torch.zeros(()))
        self.rare_weight = nn.Parameter(torch.zeros(()))
        self.unused_weight = nn.Parameter(torch.ones(()))
        self.normalization = nn.BatchNorm1d(1, affine=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.1)

    def compute_losses(self, batch):
        losses = super().compute_losses(batch)
        returns = batch["steps"]["value_target"]
        self.normalization(returns)
        losses["loss"] = losses["loss"] + (self.return_offset - returns).square().mean()
        if self.global_rank == self.trainer.world_size - 1:
            losses["loss"] = losses["loss"] + self.trainer.world_size * (self.rare_weight - 1).square()
        return losses


def assert_two_ranks_equal_one():
    """Fit run.yaml on one rank and on two, and return the state dict of the two."""
    runs.run_fit(run="one")
    runs.run_subprocess(
        *runs.build_fit_arguments(*runs.TWO_RANKS, build_callback_option("SaveFinalState"), run="two")
    )
    first_state = load_rank_record("two", rank=0)
    second_state = load_rank_record("two", rank=1)
    runs.assert_bit_equal(first_state, second_state)
    for name, expected in runs.load_run_weights("one").items():
        # Running statistics are those of rank 0's part of each batch.
        if "running_" not in name:
            torch.testing.assert_close(first_state[name], expected, atol=2e-5, rtol=0, msg=name)
    return first_state


def test_online_ranks_synchronize_every_module():
    runs.write_config(total_steps=64, batch_size=64)
    config = yaml.safe_load(Path("run.yaml").read_text())
    config["model"]["class_path"] = f"{__name__}.PPOWithAuxiliaryModule"
    Path("run.yaml").write_text(yaml.safe_dump(config))
    state = assert_two_ranks_equal_one()
    assert state["return_offset"] > 0
    assert state["rare_weight"] > 0
    assert state["unused_weight"] == 1


def test_offline_idle_rank_and_unused_parameters_give_weights_of_one_rank():
    """A step has one trajectory, so a rank is idle. BC does not use PDiT's contrastive embeddings."""
    runs.write_offline_config(
        collect={"episodes": 3},
        env={"id": "pr2l/BabyAI-v0"},
        encoder={"class_path": "pr2l.encoders.Pixels", "init_args": {"size": [56, 56]}},
        policy={"class_path": "pr2l.policies.PDiTPolicy", "init_args": {"width": 8, "layers": 1}},
        epochs=1,
        batch_size=1,
        learning_rate=1e-3,
        weight_decay=10,
    )
    assert_two_ranks_equal_one()
