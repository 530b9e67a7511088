"""These tests run on CUDA, or with `--simulate-device` on a second device that needs no GPU."""

import math
from collections import defaultdict

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from pr2l import cli
from pr2l.networks.prior import GoalPrior
from tests.support import runs
from tests.support.callbacks import Interruption, build_callback_option

PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]


def pytest_addoption(parser):
    parser.addoption("--simulate-device", action="store_true", help="use a simulated device, not CUDA")


def is_simulated(config):
    return config.getoption("--simulate-device", default=False)


def pytest_generate_tests(metafunc):
    if "precision" in metafunc.fixturenames:
        # The simulated device has no autocast kernels.
        metafunc.parametrize("precision", PRECISIONS[:1] if is_simulated(metafunc.config) else PRECISIONS)


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """The device that pr2l selects by default during the test."""
    if is_simulated(request.config):
        from tests.support import simulated_device

        simulated_device.make_default(monkeypatch)
        return simulated_device.DEVICE
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `pytest tests/devices --simulate-device`")
    return torch.device("cuda", 0)


@pytest.fixture
def assert_runs_on_device(device):
    """A function that calls `function`, and asserts that it ran networks, all with weights on `device`.

    Without this check, a command that left its networks on the CPU would pass.
    """

    def call_and_check(function, *arguments):
        class_names = defaultdict(set)

        def record_placement(module, _):
            # A constructor may call one of torch's own layers on the CPU, to find its output shape.
            is_network = not type(module).__module__.startswith("torch.")
            weight = next(module.parameters(), None)
            # STEVE-1's prior samples each goal on the CPU, whatever the policy's device.
            if is_network and weight is not None and not isinstance(module, GoalPrior):
                class_names[weight.device].add(type(module).__name__)

        with register_module_forward_pre_hook(record_placement):
            result = function(*arguments)
        assert class_names.keys() == {device}, f"expected only {device}, got {dict(class_names)}"
        return result

    return call_and_check


@pytest.fixture
def run_command(assert_runs_on_device):
    """A function that runs a command in this process, on the default device."""

    def run(command, *options):
        trainer_options = ["--trainer.accelerator=auto"] if command in ("fit", "test") else []
        return assert_runs_on_device(cli.run, [command, *options, *trainer_options])

    return run


@pytest.fixture
def fit_resume_and_test(run_command, precision):
    """A function that interrupts a fit in its second epoch, resumes it and tests its checkpoint."""

    def run(fit_arguments, loss_tag):
        fit_arguments = [*fit_arguments, f"--trainer.precision={precision}"]
        with pytest.raises(Interruption):
            run_command(*fit_arguments, build_callback_option("InterruptAtEpoch", epoch=1))
        interrupted_steps = runs.load_run_checkpoint()["pr2l"]["steps"]
        assert run_command(*fit_arguments, "--ckpt_path=last").model.steps > interrupted_steps > 0
        assert all(map(math.isfinite, runs.read_scalars(loss_tag)))
        assert all(weight.isfinite().all() for weight in runs.load_run_weights().values())
        run_command("test", "--ckpt_path=run/last.ckpt", f"--trainer.precision={precision}")
        assert runs.read_results()["steps"] == runs.load_run_checkpoint()["pr2l"]["steps"]

    return run
