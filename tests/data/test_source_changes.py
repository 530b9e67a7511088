"""Stores and checkpoints detect an edit to a user's environment, expert or encoder."""

import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash

from pr2l import Agent, cli
from pr2l.data import TrajectoryStore
from pr2l.envs.config import EnvConfig
from pr2l.errors import InputError
from pr2l.evaluation import evaluator
from pr2l.lebp import HouseholdFrames
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.source_changes import ACCEPT_VARIABLE
from pr2l.steve1 import Follower
from pr2l.steve1.goal_store import GoalStore
from pr2l.steve1.prior import load_goal_prior
from tests.support import runs
from tests.support.steve1_runs import write_policy_config, write_prior_config
from tests.support.stores import write_trajectories

MODULES = {
    "user_tasks/__init__": """
import gymnasium
gymnasium.register("Task-v0", entry_point="user_tasks.task:Task")
""",
    "user_tasks/task": """
from tests.support.fake_envs import ColorEnv

class Task(ColorEnv):
    def expert_action(self):
        from user_expert import OFFSET
        return None if OFFSET is None else (super().expert_action() + OFFSET) % 3
""",
    "user_expert": "OFFSET = 0\n",
    "user_scale": "SCALE = 1\n",
    "user_encoder": """
import torch
from pr2l.encoders import Features
from pr2l.steve1 import GoalEmbedder

class MeanColor(GoalEmbedder):
    width = 3

    def settings(self):
        return {}

    def forward(self, frames, prompts):
        from user_scale import SCALE
        return [Features.of_image(frame[None] * SCALE / 256) for frame in frames.float().mean(dim=(2, 3))]

    def embed_sentence(self, sentence):
        return torch.ones(3)
""",
}
ENV = {"id": "user_tasks:Task-v0"}
EVALUATION = {"episodes": 4, "validation_episodes": 0, "num_envs": 1, "videos": 0}
MODEL = {
    "env": ENV,
    "encoder": {"class_path": "user_encoder.MeanColor"},
    "policy": {"class_path": "pr2l.policies.MLPPolicy"},
    "evaluation": EVALUATION,
}


def unload_user_modules():
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


def edit_module(name, old, new):
    path = Path(f"{name}.py")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    unload_user_modules()


@pytest.fixture(autouse=True)
def _user_project(monkeypatch):
    Path("project/user_tasks").mkdir(parents=True)
    monkeypatch.chdir("project")
    for name, source in MODULES.items():
        Path(f"{name}.py").write_text(source)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    runs.write_offline_config(collect={"episodes": 3}, epochs=1, **MODEL)
    yield
    unload_user_modules()


def run_collect(*options):
    cli.run(["collect", "--config=run.yaml", *options])


def run_embed(*options):
    cli.run(["embed", "--config=run.yaml", *options])


def accept_edit(message, monkeypatch):
    monkeypatch.setenv(ACCEPT_VARIABLE, re.search(rf"{ACCEPT_VARIABLE}=(\S+)", str(message))[1])


def remove_digests(directory):
    """Give the store the plan that version 1 wrote."""
    path = Path(directory, "plan.json")
    plan = json.loads(path.read_text())
    del plan["source_digests"]
    path.write_text(json.dumps(plan | {"format_version": 1}))


def list_feature_stores():
    return sorted(path.parent for path in Path("demos/features").glob("*/index.json"))


def test_edited_expert_is_rejected_and_every_remedy_works(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    run_collect()
    recorded = TrajectoryStore("demos")
    digest = recorded.digest
    edit_module("user_expert", "0", "1")
    with pytest.raises(
        InputError, match=r"since demos was recorded \(edited modules: user_expert\)"
    ) as error:
        runs.run_fit()

    new_directory_option, null_option = re.findall(r"--data\.\w+ \S+", str(error.value))
    relabeled = runs.run_fit(*new_directory_option.split(), run="new").data.feature_store[0].labels
    assert relabeled.tolist() == [[(label + 1) % 3] for (label,) in recorded[0].labels]
    assert (
        runs.run_fit(*null_option.split(), run="old").data.feature_store[0].labels.tolist()
        == recorded[0].labels
    )
    assert "demos was recorded by an earlier version of the environment" in caplog.text
    with monkeypatch.context() as patch:
        accept_edit(error.value, patch)
        run_collect()
    run_collect()
    assert TrajectoryStore("demos").digest == digest


def test_unfinished_store_is_not_continued_by_an_edited_environment():
    run_collect()
    for path in (Path("demos/index.json"), TrajectoryStore("demos").get_trajectory_path(2)):
        path.unlink()
    edit_module("user_tasks/task", "% 3", "% 2")
    with pytest.raises(InputError, match=r"edited modules: user_tasks\.task") as error:
        run_collect()
    assert "--data.collect null" not in str(error.value)


def test_comments_other_scripts_and_a_move_keep_stores_and_checkpoints(monkeypatch):
    runs.run_fit()
    (store,) = list_feature_stores()
    for name in MODULES:
        edit_module(name, "\n", "  # A comment.\n")
    Path("plot.py").write_text("import user_encoder\n")
    Path.cwd().rename("../moved")
    monkeypatch.setattr(sys, "path_importer_cache", {})
    model = runs.run_fit("--ckpt_path=last", "--model.epochs=2")
    assert (model.data.feature_store.directory, model.feature_extractor.encoder.frames_encoded) == (store, 0)


def test_edit_is_detected_in_an_editable_install_of_another_interpreter(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site_packages,) = tmp_path.glob("venv/lib/*/site-packages")
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    for name in ("user_tasks", "user_expert.py"):
        shutil.move(name, checkout)
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    (site_packages / "editable.pth").write_text("\n".join([str(checkout), *libraries]))
    option = f"--env.python={tmp_path}/venv/bin/python"
    run_collect(option)
    edit_module(checkout / "user_expert", "0", "1")
    with pytest.raises(InputError, match="edited modules: user_expert"):
        run_collect(option)
    # A machine without that interpreter can still use the finished store.
    run_collect("--env.python=missing/python")


def test_collection_that_kept_nothing_names_the_cause_and_does_not_block_the_next():
    edit_module("user_expert", "0", "None")
    with pytest.raises(InputError, match=r"all 3 episodes were dropped \(3: expert_action\(\) returned None"):
        run_collect()
    edit_module("user_expert", "None", "0")
    run_collect("--collect.episodes=4")
    assert len(TrajectoryStore("demos")) == 4


@pytest.mark.parametrize("options", [[], ["--data.features=named"]])
def test_features_are_rebuilt_for_an_edited_helper_and_found_again_after_a_revert(options):
    before = runs.run_fit(*options, run="before").data.feature_store
    edit_module("user_scale", "1", "2")
    runs.assert_bit_equal(
        runs.run_fit(*options, run="after").data.feature_store[0].tokens, 2 * before[0].tokens
    )
    edit_module("user_scale", "2", "1")
    assert runs.run_fit(*options, run="reverted").data.feature_store.directory == before.directory


def test_outdated_features_without_trajectories_are_rejected_until_the_edit_is_accepted(monkeypatch):
    run_collect()
    run_embed("--out=named")
    options = ["--data.features=named", "--data.trajectories=null", "--data.collect=null"]
    edit_module("user_scale", "SCALE = 1", "SCALE = 2 - 1")
    with pytest.raises(InputError, match=r"since named was built \(edited modules: user_scale\)") as error:
        runs.run_fit(*options)
    accept_edit(error.value, monkeypatch)
    assert runs.run_fit(*options).data.feature_store.directory == Path("named")


def test_stores_without_digests_are_reused_and_detect_later_edits():
    run_collect()
    run_embed()
    (store,) = list_feature_stores()
    remove_digests(store)
    remove_digests("demos")
    settings = json.dumps(json.loads((store / "plan.json").read_text())["settings"], sort_keys=True)
    file_digest = xxhash.xxh3_128_hexdigest(Path("user_encoder.py").read_bytes())
    store = store.rename(store.with_name(xxhash.xxh3_64_hexdigest((settings + file_digest).encode())))
    assert runs.run_fit().data.feature_store.directory == store

    edit_module("user_encoder", "\n", "  # A comment.\n")
    run_embed()
    assert list_feature_stores() == [store]
    edit_module("user_scale", "1", "2")
    run_embed()
    assert len(list_feature_stores()) == 2
    edit_module("user_expert", "0", "1")
    with pytest.raises(InputError, match="edited modules: user_expert"):
        run_collect()


def test_goals_and_the_disk_cache_follow_an_edited_helper():
    trajectories = write_trajectories(lengths=[2])

    def embed_goals():
        embedder = __import__("user_encoder").MeanColor(cache_dir="cache")
        return GoalStore.open_or_create(trajectories, embedder, 1, 0, Ranks())[
            0
        ].embeddings, embedder.frames_requested

    before, _ = embed_goals()
    assert embed_goals()[1] == 0
    edit_module("user_scale", "1", "2")
    runs.assert_bit_equal(embed_goals()[0], 2 * before)


def test_lebp_frames_are_recorded_again_for_an_edited_environment():
    Path("user_house.py").write_text(
        "from pr2l.envs.house.household import HouseChores\n"
        "def create(split): return HouseChores(split=split, rooms=1, image_size=32, max_steps=2)\n"
    )

    def read_frame_size():
        data = HouseholdFrames(EnvConfig(factory="user_house:create"), "frames", episodes=1, every=1)
        return data.collate(data.get_split("train"))["rgb"].shape[1]

    assert read_frame_size() == 32
    edit_module("user_house", "32", "48")
    assert read_frame_size() == 48
    edit_module("user_house", "48", "32")
    assert read_frame_size() == 32
    assert len(list(Path("frames").rglob("index.json"))) == 2


def test_checkpoint_rejects_an_edited_encoder_wherever_it_is_loaded(monkeypatch):
    runs.run_fit()
    edit_module("user_scale", "1", "2")
    for load_checkpoint in (
        lambda: Agent.load("run/last.ckpt"),
        runs.run_evaluation,
        lambda: runs.run_fit("--model.init_from=run/last.ckpt", run="new"),
        lambda: runs.run_fit("--ckpt_path=last", "--model.epochs=2"),
    ):
        with pytest.raises(InputError, match=r"encoder's source code .*edited modules: user_scale") as error:
            load_checkpoint()
    accept_edit(error.value, monkeypatch)
    runs.run_fit("--ckpt_path=last", "--model.epochs=2")
    assert len(list_feature_stores()) == 2
    monkeypatch.delenv(ACCEPT_VARIABLE)
    Agent.load("run/last.ckpt")


def test_steve1_policy_and_prior_reject_an_edited_embedder():
    embedder = {"class_path": "user_encoder.MeanColor"}
    write_policy_config(embedder=embedder, env=ENV, instruction=None, epochs=1)
    runs.run_fit("--data.collect.episodes=3")
    write_prior_config(embedder=embedder, trajectories="play", templates=["a color"])
    cli.run(runs.build_fit_arguments("--model.epochs=1", run="prior", config="prior.yaml"))
    Follower.load("run/last.ckpt", prior="prior/last.ckpt").follow("a color")
    edit_module("user_scale", "1", "2")
    for load_checkpoint in (
        runs.run_evaluation,
        lambda: runs.run_evaluation(run="prior"),
        lambda: Follower.load("run/last.ckpt"),
        lambda: load_goal_prior("prior/last.ckpt", __import__("user_encoder").MeanColor()),
    ):
        with pytest.raises(InputError, match=r"embedder's source code .*edited modules: user_scale"):
            load_checkpoint()


def test_external_checkpoint_is_recorded_only_when_trusted(monkeypatch, tmp_path):
    runs.run_fit()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-account"))
    options = "--collect.checkpoint=run/last.ckpt", "--out=recorded"
    with pytest.raises(InputError, match=r"set collect\.trust_checkpoint to true"):
        run_collect(*options)
    run_collect(*options, "--collect.trust_checkpoint=true")
    assert len(TrajectoryStore("recorded")) == 3


def test_online_resume_rejects_an_edited_environment_and_both_remedies_work(monkeypatch):
    runs.run_fit(total_steps=64, **MODEL)
    edit_module("user_tasks/task", "% 3", "% 2")
    resume_options = "--ckpt_path=last", "--model.total_steps=128"
    with pytest.raises(InputError, match=r"environment's source code .*user_tasks\.task") as error:
        runs.run_fit(*resume_options)
    assert runs.run_fit("--model.init_from=run/last.ckpt", run="new").steps == 64
    accept_edit(error.value, monkeypatch)
    assert runs.run_fit(*resume_options).steps == 128


def test_stopped_test_is_not_continued_in_an_edited_environment(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    runs.run_fit()
    append_rows = evaluator.append_rows

    def append_rows_and_stop(*arguments):
        append_rows(*arguments)
        raise InterruptedError

    for is_edited in (False, True):
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(evaluator, "append_rows", append_rows_and_stop)
            runs.run_evaluation()
        if is_edited:
            edit_module("user_tasks/task", "% 3", "% 2")
        caplog.clear()
        runs.run_evaluation()
        assert ("Continuing a stopped test" in caplog.text) != is_edited
