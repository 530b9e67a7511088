"""PPO's imitation and contrastive losses, alone and on BabyAI."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from pr2l import Agent, cli
from pr2l.algorithms.losses.auxiliary import (
    Contrastive,
    all_gather_with_gradient,
    compute_imitation_losses,
    compute_info_nce,
)
from pr2l.envs.babyai import BabyAI
from pr2l.errors import InputError
from pr2l.evaluation.attention import compute_cell_attention
from pr2l.policies.distributions import CategoricalDistribution, GaussianDistribution
from pr2l.policies.inputs import EncodedObservation
from pr2l.runtime.ranks import Ranks
from tests.support import tiny_vlms
from tests.support.babyai_runs import create_babyai_arguments
from tests.support.callbacks import Interruption, build_callback_option, load_rank_record
from tests.support.runs import (
    TWO_RANKS,
    assert_bit_equal,
    assert_same_run,
    read_scalars,
    run_evaluation,
    run_fit,
    run_subprocess,
)


def create_observation(**fields):
    return EncodedObservation(torch.zeros(0), torch.zeros(0), "", **fields)


def test_info_nce_equals_a_case_worked_by_hand():
    views = torch.tensor([[2.0, 0], [0.6, 0.8], [0, 1]])
    missions = torch.tensor([[1.0, 0], [1, 0], [0, 3]])
    # The cosines are [1, 1, 0], [0.6, 0.6, 0.8] and [0, 0, 1], and the first two share their mission.
    by_view = [1 + math.exp(-2), 1 + math.exp(0.4), 1 + 2 * math.exp(-2)]
    by_mission = [1 + math.exp(-2), 1 + math.exp(-1.2), 1 + math.exp(-2) + math.exp(-0.4)]
    expected = sum(map(math.log, by_view + by_mission)) / 6
    assert compute_info_nce(views, missions, torch.tensor([7, 7, 9]), 0.5).item() == pytest.approx(expected)
    assert compute_info_nce(views, missions, torch.tensor([7, 7, 7]), 0.5).item() == 0


def test_imitation_equals_a_case_worked_by_hand():
    logits = torch.tensor([[[0.25, 0.75]], [[0.9, 0.1]], [[0.6, 0.4]]]).log()
    losses = compute_imitation_losses(
        CategoricalDistribution(logits),
        [create_observation(expert_action=[0]), create_observation(expert_action=[0]), create_observation()],
        normalize_actions=lambda actions: actions,
    )
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(
        {"imitation_loss": -math.log(0.25 * 0.9) / 3, "expert_agreement": 1 / 3, "advised_share": 2 / 3}
    )


def test_continuous_imitation_normalizes_the_expert_action():
    losses = compute_imitation_losses(
        GaussianDistribution(torch.tensor([[[0.5, math.log(2)]]] * 2)),
        [create_observation(expert_action=[25.0]), create_observation()],
        normalize_actions=lambda actions: actions / 10,
    )
    # The normalized label is one standard deviation from the mean.
    negative_log_likelihood = 0.5 + math.log(2 * math.sqrt(2 * math.pi))
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(
        {"imitation_loss": negative_log_likelihood / 2, "expert_absolute_error": 1, "advised_share": 0.5}
    )


def test_mean_contrastive_gradient_of_two_ranks_equals_that_of_one():
    torch.manual_seed(0)
    views = torch.randn(6, 4, requires_grad=True)
    missions = torch.randn(6, 4)
    ids = torch.arange(6) // 2

    class FakeRanks(Ranks):
        def all_reduce(self, values):
            return views.detach().view(2, 3, 4).clone()

    gathered = [all_gather_with_gradient(views.chunk(2)[rank], FakeRanks(rank, 2)) for rank in range(2)]
    mean = sum(compute_info_nce(rows, missions, ids, 0.1) for rows in gathered) / 2
    torch.testing.assert_close(
        torch.autograd.grad(mean, views),
        torch.autograd.grad(compute_info_nce(views, missions, ids, 0.1), views),
    )


@pytest.fixture
def siglip(baselines):
    shutil.copytree(baselines / "siglip", "siglip")
    tiny_vlms.build_tokenizer("$A </s>").save_pretrained("siglip")
    return "siglip"


def test_frozen_mission_embeddings_equal_transformers(siglip):
    texts = ["is there a spider", "is there a cow", "is there a spider"]
    model = transformers.AutoModel.from_pretrained(siglip)
    tokenizer = tiny_vlms.build_tokenizer("$A </s>")
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt").input_ids
    missions = model.text_model(ids).pooler_output
    embeddings = torch.randn(3, 2, missions.shape[1])
    encoded_observations = [create_observation(fields={"mission": text}) for text in texts]
    torch.testing.assert_close(
        Contrastive(1, text_model=siglip).compute_loss(embeddings, encoded_observations, Ranks()),
        compute_info_nce(embeddings[:, 0], missions, torch.tensor([0, 1, 0]), 0.1),
    )


@pytest.mark.parametrize(
    ("overlay", "losses"),
    [
        ("no_contrastive", {"imitation"}),
        ("no_imitation", {"contrastive"}),
        ("no_interleaving", {"imitation", "contrastive"}),
        ("plain_ppo", set()),
        ("siglip_missions", {"imitation", "contrastive"}),
        ("vlm", {"imitation"}),
    ],
)
def test_each_overlay_trains_with_its_own_losses(overlay, losses, siglip, tiny_vlm):
    width = tiny_vlms.build_text_config()["hidden_size"]
    options = {
        "siglip_missions": [
            f"--model.contrastive.text_model={siglip}",
            f"--model.policy.embedding_size={width}",
        ],
        "vlm": [f"--model.encoder.model={tiny_vlm()}"],
    }.get(overlay, [])
    model = cli.run(create_babyai_arguments(*options, overlay=overlay)).model
    assert {
        name for name in ("imitation", "contrastive") if f"ppo/{name}_loss" in model.epoch_metrics
    } == losses
    assert model.epoch_metrics["ppo/first_ratio_error"] < 1e-4
    if overlay == "vlm":
        assert "I must go to a key." in model.feature_extractor.format_prompt({"mission": "go to a key"})


def test_pdit_resumes_exactly_repeats_its_test_in_python_and_draws_attention():
    cli.run(create_babyai_arguments(run="uninterrupted"))
    with pytest.raises(Interruption):
        cli.run(create_babyai_arguments(build_callback_option("InterruptAtEpoch", epoch=1)))
    cli.run(create_babyai_arguments("--ckpt_path=last"))
    assert_same_run("run", "uninterrupted")

    row = run_evaluation("--model.env.max_episode_steps=64")["rows"][0]
    agent = Agent.load("run/last.ckpt")
    env = BabyAI()
    observation, info = env.reset(seed=row["seed"])
    maps = compute_cell_attention(agent, agent.env_spec.convert_observation(observation, info))
    assert [name for name, _ in maps[:-2]] == info["mission"].split()
    assert all(weights.shape == (7, 7) and 0 < weights.sum() < 1 for _, weights in maps)
    agent.reset(row["seed"])
    while "success" not in info:
        observation, *_, info = env.step(agent.act(observation))
    assert (env.level.step_count, info["success"]) == (row["length"], row["success"])

    cli.run(["attention", "--ckpt_path=run/last.ckpt", "--episodes=2"])
    with Image.open("run/attention.png") as image:
        assert image.width > image.height


def test_imitation_loss_alone_learns_the_expert_actions():
    model = run_fit(imitation_coeff=100, total_steps=512)
    assert read_scalars("ppo/expert_agreement")[0] < 0.8
    assert model.epoch_metrics["ppo/expert_agreement"] > 0.95


def test_two_ranks_keep_equal_weights_in_mixed_precision():
    run_subprocess(
        *create_babyai_arguments(
            *TWO_RANKS,
            "--model.num_envs=2",
            "--trainer.precision=bf16-mixed",
            build_callback_option("RecordOnlineUpdates"),
        )
    )
    assert_bit_equal(*(load_rank_record(rank=rank)["weights"] for rank in range(2)))
    assert min(read_scalars("ppo/contrastive_loss")) > 0


def test_fit_rejects_contrastive_loss_without_missions():
    with pytest.raises(InputError, match="needs a policy that reads a mission"):
        run_fit(contrastive={"coeff": 1})
    assert not Path("run").exists()
