"""Checks that a simulator starts and renders, and suggests a fix for each known failure."""

import importlib.util
import re
import time
from pathlib import Path

from pr2l.envs.config import EnvConfig
from pr2l.envs.spec import EnvSpec
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError, Pr2lError, require

# The display name and the Gymnasium id of each simulator that an extra installs, by its module.
_EXTRA_SIMULATORS = {
    "panda3d": ("house (Panda3D)", "pr2l/HouseObjectNav-v0"),
    "minigrid": ("BabyAI (MiniGrid)", "pr2l/BabyAI-v0"),
    "metaworld": ("Meta-World (MuJoCo)", "pr2l/MetaWorld-v0"),
}
# The Gymnasium id of each simulator that runs in its own interpreter, by its display name.
_EXTERNAL_SIMULATORS = {
    "Habitat": "pr2l/HabitatObjectNav-v0",
    "MineDojo": "pr2l/MineDojo-v0",
    "ALFRED": "pr2l/Alfred-v0",
}
# A fragment of an error message, and its remedy. The first fragment that matches applies.
_REMEDIES = {
    "No module named 'vizdoom'": "install it: pip install vizdoom",
    "No module named 'gymnasium'": "install gymnasium for the interpreter in env.python",
    "No module named 'habitat": "run scripts/setup_habitat.sh, and name its interpreter in env.python",
    "No module named 'minedojo'": "run scripts/setup_minedojo.sh, and name its interpreter in env.python",
    "No module named 'ai2thor'": "run scripts/setup_alfred.sh, and name its interpreter in env.python",
    **dict.fromkeys(
        ("dcfaf61", "brandonhoughton"),
        "run scripts/setup_minedojo.sh again, which patches MineDojo's build.gradle",
    ),
    **dict.fromkeys(
        ("determine java version", "JAVA_HOME", "class file major version", "java: command not found"),
        "install JDK 8, the only version that builds Minecraft, as scripts/setup_minedojo.sh does",
    ),
    "Unity exited": "read Unity's log under ~/.config/unity3d, and check that the X server has GLX",
    "No module named 'magnum'": "install habitat-sim: run scripts/setup_habitat.sh",
    "No module named": "install that module for the worker's interpreter, or run from its directory",
    "cannot open shared object": "install the system package that contains that library",
    "CUDA device": "install the NVIDIA driver's EGL library, or run: pr2l doctor "
    "--env.id pr2l/HabitatObjectNav-v0 --env.python .venv-habitat/bin/python --env.kwargs.gpu_device_id=-1",
    "EGL": "install the EGL driver (Debian: libegl1 libgl1-mesa-dri), and check access to the GPU",
    "display": "provide a display: put `xvfb-run -a` before the command",
    "did not answer": "raise env.start_timeout, if the simulator is only slow to start",
    "single color": "check the renderer's graphics driver",
}


def find_installed_simulators() -> dict[str, EnvConfig]:
    """Return the config of one environment for each installed simulator, by the simulator's name."""
    simulators = {"arena (ViZDoom)": EnvConfig(id="pr2l/ArenaSpot-v0", start_timeout=60)}
    for module_name, (name, env_id) in _EXTRA_SIMULATORS.items():
        if importlib.util.find_spec(module_name):
            simulators[name] = EnvConfig(id=env_id, start_timeout=60)
    for name, env_id in _EXTERNAL_SIMULATORS.items():
        # The setup scripts create this interpreter.
        interpreter_path = Path(f".venv-{name.lower()}/bin/python")
        if interpreter_path.exists():
            # The timeout is long because Minecraft is built on its first start.
            simulators[name] = EnvConfig(id=env_id, python=str(interpreter_path), start_timeout=1800)
    return simulators


def check_environment(env_config: EnvConfig) -> tuple[str, EnvSpec]:
    """Reset and step the environment once, without restarts. Return a summary and the environment's spec."""
    start_time = time.perf_counter()
    env_config.max_restarts = 0
    with EnvPool(env_config, "train", [0]) as pool:
        initial_observation = pool.episodes[0].observation
        next_observation = pool.step({0: [0] * pool.env_spec.action_size})[0].observation
    frames = [*initial_observation.images, *next_observation.images]
    require(any((frame != frame[0, 0]).any() for frame in frames), "every rendered frame has a single color")
    height, width, _ = initial_observation.rgb.shape
    elapsed_seconds = time.perf_counter() - start_time
    return f"rendered {width}x{height} frames in {elapsed_seconds:.1f} s", pool.env_spec


def find_remedy(error: Pr2lError) -> str | None:
    """Return how to fix `error`, or None if that is unknown or its message already says so."""
    message = str(error)
    if isinstance(error, InputError) and re.search("install |run scripts/", message):
        return None
    return next((remedy for fragment, remedy in _REMEDIES.items() if fragment in message), None)
