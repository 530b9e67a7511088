import logging

import pytest
import torch

_requires_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=_requires_two_gpus)])
def accelerator(request):
    """The option that selects an accelerator with at least two devices."""
    return f"--trainer.accelerator={request.param}"


@pytest.fixture
def info_log(caplog):
    caplog.set_level(logging.INFO, "pr2l")
    return caplog
