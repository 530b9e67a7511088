import pytest
import torch

from pr2l.encoders.vlm.optimized.cuda_graphs import GraphRunner


def _capture_fake_graph(_runner, function, inputs):
    """Return a function that runs on the CPU and, like a CUDA graph, accepts only the captured shapes."""

    def replay(*replay_inputs):
        assert [tensor.shape for tensor in replay_inputs] == [tensor.shape for tensor in inputs]
        return function(*replay_inputs)

    return replay


@pytest.fixture
def captured_graphs(monkeypatch):
    """Return a list to which each captured graph is appended. Without a GPU, the graphs are fakes."""
    graphs = []
    capture_graph = GraphRunner._capture_graph
    initialize_runner = GraphRunner.__init__

    def initialize_enabled_runner(runner, *args, **kwargs):
        initialize_runner(runner, *args, **kwargs)
        runner.enabled = True

    def capture_and_record_graph(*args):
        graphs.append(capture_graph(*args))
        return graphs[-1]

    if not torch.cuda.is_available():
        capture_graph = _capture_fake_graph
        monkeypatch.setattr(GraphRunner, "__init__", initialize_enabled_runner)
    monkeypatch.setattr(GraphRunner, "_capture_graph", capture_and_record_graph)
    return graphs
