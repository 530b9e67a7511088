"""The real minedojo package in its own interpreter, with only its bridge to the game replaced."""

import json
import math
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from pr2l.envs.config import EnvConfig
from pr2l.envs.mobs import Action, create_action_table
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError, SimulatorError
from tests.support.minedojo_client import FAKE_MINEDOJO_ID, read_ticks
from tests.support.runs import CONFIGS_DIRECTORY, run_subprocess

pytestmark = pytest.mark.slow

FORWARD = Action(forward=1)
ATTACK = Action(attack=True)
USE = Action(use=True)
TURN_AROUND = [Action(yaw=60)] * 3


@pytest.fixture
def create_pool(simulator_python):
    """Return a function that starts one environment for the given task on the fake bridge."""

    def create(task_name):
        config = EnvConfig(FAKE_MINEDOJO_ID, kwargs={"task": task_name}, python=simulator_python("minedojo"))
        return EnvPool(config, "train", [0])

    return create


def run_actions(pool, actions):
    """Take each `Action` in environment 0, and return the results of the steps."""
    table = create_action_table(limits_pitch=pool.env_spec.action_counts == [53])
    return [pool.step({0: [table.index(action)]})[0] for action in actions]


def test_all_89_actions_are_sent_in_the_order_of_appendix_b(create_pool):
    turns = [([], [pitch, yaw]) for pitch in range(-60, 61, 15) for yaw in range(-60, 61, 15)]
    keys = ["forward", "back", "left", "right", "jump", "forward jump", "attack", "use"]
    with create_pool("milk_cow") as pool:
        assert pool.env_spec.action_counts == [89]
        first_observation = pool.episodes[0].observation
        assert first_observation.rgb.shape == (160, 256, 3)
        assert first_observation.rgb[0, 0].tolist() == [255, 0, 0]
        # Position, pitch, yaw, and the previous action, which is the no-op at index 40.
        assert first_observation.extras.tolist() == [0, 64, 0, 0, 0, *[0] * 40, 1, *[0] * 48]
        for action in range(89):
            pool.step({0: [action]})
    key_presses = [(key_names.split(), [0, 0]) for key_names in keys]
    assert [(tick["held"], tick["camera"]) for tick in read_ticks()[-89:]] == turns + key_presses


@pytest.mark.parametrize("task_name", ["combat_spider", "combat_zombie", "combat_enderman", "combat_pigman"])
def test_combat_rewards_and_labels_in_two_scripted_episodes(create_pool, task_name):
    # One miss, one hit on a distractor, and then two hits on the target.
    actions = [ATTACK, *TURN_AROUND, ATTACK, *TURN_AROUND, FORWARD, FORWARD, ATTACK, ATTACK]
    with create_pool(task_name) as pool:
        for seed in range(2):
            pool.reset({0: seed})
            # A level ray passes above the spider and the distractors.
            _, *steps = run_actions(pool, [Action(pitch=15), *actions])
            assert [step.reward for step in steps] == [0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 11]
            assert [step.done for step in steps] == [False] * 11 + [True]
            assert steps[-1].success
            sides = [step.observation.fields["target_side"] for step in steps[:8]]
            # At 60 degrees, a corner of the spider's wide bounding box is still in the frame.
            left, right = ("left", "right") if task_name == "combat_spider" else ("none", "none")
            assert sides == ["middle", left, "none", "none", "none", "none", right, "middle"]
    commands = " ".join(tick["chat"] or "" for tick in read_ticks())
    assert ("ench:" in commands) == (task_name == "combat_enderman")
    assert ("Anger" in commands) == (task_name == "combat_pigman")
    assert read_ticks()[-3]["armed_mobs"] == (["zombie_pigman"] if task_name == "combat_pigman" else [])


@pytest.mark.parametrize(("task_name", "approach_scale"), [("milk_cow", 0.1), ("shear_sheep", 1)])
def test_harvest_rewards_in_two_scripted_episodes(create_pool, task_name, approach_scale):
    # A level ray passes above the animal, so only the steps with a pitch measure its distance.
    away_and_back = [Action(pitch=-15), *TURN_AROUND, FORWARD, *TURN_AROUND, FORWARD, Action(pitch=15)]
    with create_pool(task_name) as pool:
        for seed in range(2):
            pool.reset({0: seed})
            steps = run_actions(pool, [Action(pitch=15), USE, FORWARD, *away_and_back, FORWARD, USE])
            progress = approach_scale * 0.5 / math.cos(math.radians(15))
            expected = [0, 0, progress, *[0] * 10, progress, 10]
            assert [step.reward for step in steps] == pytest.approx(expected)
            assert (steps[-1].terminated, steps[-1].success) == (True, True)


def test_labels_locate_an_animal_at_every_heading(create_pool):
    with create_pool("milk_cow") as pool:
        for heading in (0, 90, 180, 225, 270):
            # At yaw 0 the player faces +z, and at yaw 90 it faces -x.
            angle = math.radians(heading)
            Path("mob.json").write_text(json.dumps([-5 * math.sin(angle), 5 * math.cos(angle)]))
            pool.reset({0: 0})
            run_actions(pool, [Action(yaw=15)] * (heading // 15))
            # Turning right moves the cow to the left of the frame, whose edge is at 48 degrees.
            steps = run_actions(pool, [Action(yaw=yaw) for yaw in (0, 30, 30, -60, -30, -30)])
            labels = [step.observation.fields for step in steps]
            sides = [label["target_side"] for label in labels]
            assert sides == ["middle", "left", "none", "middle", "right", "none"]
            assert [label["target_visible"] for label in labels] == ["True", "True", "False"] * 2


def test_spider_task_limits_pitch_ends_on_death_or_timeout_and_resets_mobs(create_pool):
    with create_pool("combat_spider") as pool:
        initial_mobs = read_ticks()[-1]["mobs"]
        assert Counter(initial_mobs) == Counter(["spider", "cow", "pig", "chicken", "sheep"])
        steps = run_actions(pool, [Action(pitch=-30), *[Action(pitch=30)] * 4])
        assert [step.observation.extras[3] for step in steps] == [-15, 15, 45, 75, 75]
        # A jump kills the player in the fake bridge.
        (death,) = run_actions(pool, [Action(jump=True)])
        assert (death.terminated, death.success, death.reward) == (True, False, 0)
        for seed in range(20):
            pool.reset({0: seed})
        assert read_ticks()[-1]["mobs"] == initial_mobs
        steps = run_actions(pool, [Action()] * 500)
        assert not any(step.terminated for step in steps)
        assert [step.truncated for step in steps] == [False] * 499 + [True]

        # The same seed summons the five mobs at the same positions, and another seed does not.
        pool.reset({0: 19})
        summon_commands = [
            tick["chat"] for tick in read_ticks() if (tick["chat"] or "").startswith("/summon")
        ]
        assert summon_commands[-5:] == summon_commands[-10:-5] != summon_commands[-15:-10]
        Path("disconnect").touch()
        assert run_actions(pool, [Action(forward=-1)])[0].crashed


@pytest.mark.parametrize(
    ("build_output", "remedy"),
    [
        (
            "> Could not find com.github.SpongePowered:MixinGradle:dcfaf61.",
            "run scripts/setup_minedojo.sh again",
        ),
        ("Could not determine java version from '17.0.15'.", "install JDK 8"),
    ],
)
def test_doctor_suggests_fixes_for_known_build_errors(simulator_python, monkeypatch, build_output, remedy):
    monkeypatch.setenv("BRIDGE_FAILURE", build_output)
    options = [
        f"--config={CONFIGS_DIRECTORY / 'minedojo/milk_cow.yaml'}",
        f"--env.id={FAKE_MINEDOJO_ID}",
        f"--env.python={simulator_python('minedojo')}",
    ]
    assert f"To fix it, {remedy}" in run_subprocess("doctor", *options, expected_status=1)


@pytest.fixture
def real_bridge_config(simulator_python, monkeypatch):
    """Return a config with MineDojo's own launcher, for which `bin/` has empty programs."""
    python = simulator_python("minedojo")
    Path("bin").mkdir()
    for program in ("java", "xrandr", "xauth", "xvfb-run"):
        Path("bin", program).touch(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    return EnvConfig("pr2l/MineDojo-v0", python=python)


def test_missing_xrandr_is_reported_before_launch(real_bridge_config, monkeypatch):
    Path("bin/xrandr").unlink()
    Path("bin/sh").symlink_to(shutil.which("sh"))
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    with pytest.raises(InputError, match=r"needs xrandr on PATH: install .* x11-xserver-utils"):
        EnvPool(real_bridge_config, "train", [0])


def test_timeout_of_the_build_reports_its_output_and_leaves_no_logs(real_bridge_config, monkeypatch):
    # The output exceeds the pipe's capacity, so the marker appears only after MineDojo has read from it.
    marker = Path("bin/marker").absolute()
    Path("bin/xvfb-run").write_text(
        f"#!/bin/sh\nyes '> Task :decompileMc' | head -n 9000\ntouch '{marker}'\nsleep 600"
    )
    clock = SimpleNamespace(monotonic=lambda: 1e9 if marker.exists() else 0)
    monkeypatch.setattr("pr2l.envs.vector.process.time", clock)
    with pytest.raises(SimulatorError, match=r"(?s)did not answer.*Task :decompileMc"):
        EnvPool(real_bridge_config, "train", [0])
    assert list(Path().iterdir()) == [Path("bin")]


def test_setup_replaces_the_unavailable_gradle_plugins(simulator_python):
    prefix = Path(simulator_python("minedojo")).parents[1]
    (path,) = prefix.glob("lib/python3.11/site-packages/minedojo/sim/Malmo/Minecraft/build.gradle")
    shutil.copy(path, "build.gradle")
    for _ in range(2):
        subprocess.run([CONFIGS_DIRECTORY.parent / "scripts/patch_minedojo.sh", "build.gradle"], check=True)
    text = Path("build.gradle").read_text()
    assert "dcfaf61" not in text and "brandonhoughton" not in text
    assert text.count("'com.github.yunfanjiang:ForgeGradle:FG_2.2_patched-SNAPSHOT'") == 2
    buildscript = text.partition("plugins {")[0]
    assert buildscript.count("maven { url 'https://repo.spongepowered.org/repository/maven-public/' }") == 1
    assert "classpath('org.spongepowered:mixingradle:0.6-SNAPSHOT')" in buildscript
