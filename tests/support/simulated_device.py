"""A second torch device that computes on the CPU and enforces CUDA's placement rules.

It shows nothing about kernels, autocast, CUDA graphs, memory or NCCL. Importing this module registers torch's
PrivateUse1 backend, which cannot be undone and replaces CUDA as the process's accelerator, so only
`pytest tests/devices --simulate-device` imports it. `tests/devices/test_placement_rules.py` checks the same
rules against this device and against CUDA.
"""

import functools

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from pr2l.encoders import Encoder
from pr2l.runtime.ranks import Ranks

aten = torch.ops.aten
_INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_OPERATORS_WITHOUT_SCALARS = {aten.cat, aten.stack}


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.simulated`. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        """Do nothing: every operator is synchronous."""


backend_registration._setup_privateuseone_for_python_backend("simulated", _DeviceModule())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("simulated", 0)


class SimulatedTensor(torch.Tensor):
    """A tensor that reports `DEVICE` and keeps its values in `cpu_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        with torch.inference_mode(cpu_tensor.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=DEVICE, **layout
            )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        _check_placement(operator, args, kwargs or {})
        if operator is aten._thnn_fused_lstm_cell.default:
            # Inference mode skips the autograd kernel that is registered below.
            return _run_lstm_cell(*args)
        return _run_on_cpu(operator, *args, **kwargs or {})

    # With these two methods, `Module.to` swaps parameters in place, so tied weights stay tied.
    def __tensor_flatten__(self):
        return ["cpu_tensor"], None

    @staticmethod
    def __tensor_unflatten__(inner_tensors, *_):
        return SimulatedTensor(inner_tensors["cpu_tensor"])

    # torch implements the methods below on a tensor's storage, which a wrapper subclass does not have.
    def __repr__(self):
        return f"SimulatedTensor({self.cpu_tensor!r})"

    def __format__(self, format_spec):
        return format(self.cpu_tensor, format_spec)

    def __reduce_ex__(self, protocol):
        return self.cpu_tensor.__reduce_ex__(protocol)

    def untyped_storage(self):
        return self.cpu_tensor.untyped_storage()

    def tolist(self):
        return self.cpu_tensor.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.cpu_tensor.numpy(force=True)


def _check_placement(operator, args, kwargs):
    """Raise where CUDA would, for an operator that has at least one argument on `DEVICE`."""
    packet = operator.overloadpacket
    if packet is aten.copy_:
        return
    if packet in _INDEXING_OPERATORS and isinstance(args[0], SimulatedTensor):
        # A device tensor accepts CPU indices.
        args = (args[0], *args[2:])
    accepts_scalars = packet not in _OPERATORS_WITHOUT_SCALARS
    for index, value in enumerate(tree_leaves((args, kwargs))):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{DEVICE.type}' device type for generator but found 'cpu'")
        if isinstance(value, torch.Tensor) and not isinstance(value, SimulatedTensor):
            is_output = index == 0 and operator._schema.is_mutable
            if value.ndim or is_output or not accepts_scalars:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {operator} got {DEVICE} and "
                    f"a tensor of shape {list(value.shape)} on {value.device}"
                )


def _run_on_cpu(operator, *args, **kwargs):
    """Run `operator` on the CPU, and return its outputs on the `device` argument, by default `DEVICE`."""
    output_device = kwargs.get("device") or DEVICE
    inputs_by_id = {}

    def unwrap_input(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        cpu_tensor = value.cpu_tensor if isinstance(value, SimulatedTensor) else value
        inputs_by_id[id(cpu_tensor)] = value
        return cpu_tensor

    def wrap_output(value):
        if not isinstance(value, torch.Tensor) or output_device.type != DEVICE.type:
            return value
        if operator._schema.is_mutable and id(value) in inputs_by_id:
            return inputs_by_id[id(value)]
        return SimulatedTensor(value)

    cpu_args, cpu_kwargs = tree_map(unwrap_input, (args, kwargs))
    return tree_map(wrap_output, operator(*cpu_args, **cpu_kwargs))


def _copy_from(source, destination, non_blocking=False):
    destination.cpu_tensor.copy_(source)
    return destination


def _run_lstm_cell(input_gates, hidden_gates, cell_state, input_bias=None, hidden_bias=None):
    """The fused cell that `nn.LSTM` calls on any accelerator, which has no CPU kernel."""
    gates = sum(term for term in (input_gates, hidden_gates, input_bias, hidden_bias) if term is not None)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell_state = forget_gate.sigmoid() * cell_state + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell_state.tanh(), cell_state, gates


_library = torch.library.Library("aten", "IMPL")
_library.impl("_thnn_fused_lstm_cell", _run_lstm_cell, "AutogradPrivateUse1")
# `torch.tensor` calls these two operators with `__torch_dispatch__` disabled.
_library.impl("_local_scalar_dense", lambda tensor: tensor.cpu_tensor.item(), "PrivateUse1")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
# Other factories call `empty`. The last three would resize its result, which a wrapper subclass cannot do.
for _factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    _library.impl(_factory, functools.partial(_run_on_cpu, _factory), "PrivateUse1")


class SimulatedAccelerator(CPUAccelerator):
    def setup_device(self, device):
        """Accept `DEVICE`, which `CPUAccelerator` would reject."""


def make_default(monkeypatch):
    """Make pr2l select `DEVICE` wherever it would select a GPU."""

    def build_trainer(**options):
        placement = {"accelerator": SimulatedAccelerator(), "strategy": SingleDeviceStrategy(DEVICE)}
        return Trainer(**options | placement)

    def get_type(value):
        is_parameter = isinstance(value, SimulatedTensor) and isinstance(value, torch.nn.Parameter)
        return torch.nn.Parameter if is_parameter else type(value)

    # The fast paths take a parameter of a tensor subclass for a quantized one, and would not run.
    monkeypatch.setattr("pr2l.encoders.vlm.optimized.conditions.type", get_type, raising=False)
    monkeypatch.setattr("pr2l.training.trainer_factory.Trainer", build_trainer)
    monkeypatch.setattr(Encoder, "device", property(lambda encoder: encoder._device or DEVICE))
    for command_module in ("collect", "embed", "household"):
        target = f"pr2l.cli.commands.{command_module}.launch_ranks"
        monkeypatch.setattr(target, lambda devices, num_nodes: Ranks(device=DEVICE))
