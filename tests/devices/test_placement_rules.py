"""The simulated device accepts and rejects what CUDA does, and so finds a misplaced tensor."""

import numpy as np
import pytest
import torch

from pr2l.policies import CNNPolicy
from tests.support import runs

ACCEPTED = {
    "cpu_scalar_operand": lambda on_device, on_cpu: on_device * on_cpu[1],
    "cpu_indices": lambda on_device, on_cpu: on_device[on_cpu.long().flip(0)],
    "list_indices": lambda on_device, on_cpu: on_device[[2, 0]],
    "copy_to_cpu": lambda on_device, on_cpu: on_cpu.copy_(2 * on_device),
    "copy_to_device": lambda on_device, on_cpu: on_device.copy_(2 * on_cpu),
    "index_put_cpu_scalar": lambda on_device, on_cpu: on_device.index_put_([on_cpu > 0], on_cpu[2]),
}
REJECTED = {
    "cpu_operand": lambda on_device, on_cpu: on_device + on_cpu,
    "device_scalar_operand": lambda on_device, on_cpu: on_cpu + on_device[0],
    "cpu_scalar_output": lambda on_device, on_cpu: on_cpu[0].add_(on_device[0]),
    "stack_cpu_scalar": lambda on_device, on_cpu: torch.stack([on_device[0], on_cpu[0]]),
    "device_indices": lambda on_device, on_cpu: on_cpu[on_device.long()],
    "gather_cpu_indices": lambda on_device, on_cpu: on_device.gather(0, on_cpu.long()),
    "cpu_mask": lambda on_device, on_cpu: on_device.masked_fill(on_cpu > 0, 0),
    "index_put_cpu_values": lambda on_device, on_cpu: on_device.index_put_([on_cpu.long()], on_cpu),
    "cpu_generator": lambda on_device, on_cpu: on_device.normal_(generator=torch.Generator()),
    "numpy": lambda on_device, on_cpu: np.asarray(on_device),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted_operation_equals_cpu_result(name, device):
    actual = ACCEPTED[name](torch.arange(3.0, device=device), torch.arange(3.0))
    assert actual.tolist() == ACCEPTED[name](torch.arange(3.0), torch.arange(3.0)).tolist()


@pytest.mark.parametrize("name", REJECTED)
def test_operation_across_devices_is_rejected(name, device):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        REJECTED[name](torch.arange(3.0, device=device), torch.arange(3.0))


def test_fit_fails_on_misplaced_tensor(run_command, monkeypatch):
    summarize = CNNPolicy.summarise

    def summarize_with_cpu_bias(policy, *inputs):
        summary = summarize(policy, *inputs)
        return summary + torch.zeros(summary.shape[-1])

    monkeypatch.setattr(CNNPolicy, "summarise", summarize_with_cpu_bias)
    runs.write_config()
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        run_command(*runs.build_fit_arguments())


def test_network_left_on_cpu_is_detected(assert_runs_on_device):
    class Network(torch.nn.Linear):
        pass

    with pytest.raises(AssertionError, match="Network"):
        assert_runs_on_device(Network(1, 1), torch.zeros(1))
