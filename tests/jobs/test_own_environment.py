"""A researcher brings an environment, and follows docs/own-environment.md."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import psutil
import pytest
import yaml

from pr2l import Agent, cli
from pr2l.errors import InputError
from tests.support.processes import wait_for_exit, wait_until
from tests.support.runs import (
    PR2L_PROGRAM,
    TWO_RANKS,
    build_vlm_settings,
    load_run_checkpoint,
    read_episodes,
    run_evaluation,
    run_subprocess,
    write_config,
)

# This environment is not installed, shows its state only when rendered, and reports no success.
LAMP_MODULE = '''
import pathlib, time
import gymnasium, numpy as np

class Lamp(gymnasium.Env):
    """Press the button if the lamp is lit."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit = self.np_random.random() < 0.5
        self.shade = self.np_random.integers(40)
        return int(self.lit), {"target": "lamp", "target_visible": np.bool_(self.lit)}

    def step(self, action):
        self.steps += 1
        if self.steps == 80 and pathlib.Path("stall").exists():
            pathlib.Path("stalled").touch()
            time.sleep(3600)
        return int(self.lit), float(action == self.lit), True, False, {}

    def render(self):
        rgb = np.zeros((32, 32, 3), np.uint8)
        rgb[2:-2, 2:-2] = 1 + self.shade + 200 * self.lit
        return rgb

gymnasium.register("Lamp-v0", Lamp)
'''
RUN = "checkpoints/run+prompt"


def test_choose_a_prompt_train_on_two_ranks_interrupt_resume_evaluate_and_act(tiny_vlm, monkeypatch, capsys):
    Path("mes essais é").mkdir()
    monkeypatch.chdir("mes essais é")
    Path("lamp.py").write_text(LAMP_MODULE)
    write_config(
        env={"id": "lamp:Lamp-v0", "success_above": 0}, total_steps=512, **build_vlm_settings(tiny_vlm())
    )

    cli.run(["doctor", "--config=run.yaml"])
    assert "rendered 32x32" in capsys.readouterr().out
    with pytest.raises(InputError, match="its actions are random"):
        cli.run(["prompts", "run.yaml", "--label=action"])
    candidates = ["Is the {target} lit?", "Is it dark?"]
    cli.run(
        ["prompts", "run.yaml", *(f"--prompt={text}" for text in candidates), "--frames=20", "--out=chosen"]
    )
    selected_prompt = yaml.safe_load(Path("chosen/prompt.yaml").read_text())["model"]["init_args"]["prompt"]
    assert selected_prompt in candidates

    Path("stall").touch()
    arguments = ["fit", "--config=run.yaml", "--config=chosen/prompt.yaml", *TWO_RANKS, "--ckpt_path=last"]
    with Path("output").open("w") as output:
        process = psutil.Popen(
            [*PR2L_PROGRAM, *arguments], stdout=output, stderr=subprocess.STDOUT, process_group=0
        )
    wait_until(lambda: Path("stalled").exists() or process.poll() is not None)
    descendant_pids = [child.pid for child in process.children(recursive=True)]
    os.killpg(process.pid, signal.SIGINT)  # A terminal sends Ctrl-C to the whole process group.
    assert process.wait(30) == 128 + signal.SIGINT
    wait_for_exit(descendant_pids, timeout=3)
    assert "Stopped by SIGINT" in Path("output").read_text()
    assert "Traceback" not in Path("output").read_text()
    assert load_run_checkpoint(RUN)["pr2l"]["steps"] == 128

    Path("stall").unlink()
    assert "at step 128" in run_subprocess(*arguments, program=[Path(sys.executable).with_name("lightning")])
    assert load_run_checkpoint(RUN)["pr2l"]["fingerprint"]["prompt"] == selected_prompt
    assert len({row["seed"] for row in read_episodes(RUN)}) == len(read_episodes(RUN)) == 512
    assert json.loads(Path(RUN, "progress.json").read_text())["steps"] == 512
    assert not list(Path(RUN).glob("config-from-step-*"))

    results = run_evaluation(run=RUN)
    assert results["success_rate"] == results["mean_return"] > 0.9
    monkeypatch.syspath_prepend(".")
    agent = Agent.load(f"{RUN}/last.ckpt")
    env = gymnasium.make("lamp:Lamp-v0", render_mode="rgb_array")
    for row in results["rows"]:
        observation, info = env.reset(seed=row["seed"])
        agent.reset()
        assert env.step(agent.act(observation, info, frame=env.render()))[1] == row["return"]
