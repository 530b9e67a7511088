from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from pr2l.deployment.export import convert_to_onnx, verify_model
from pr2l.deployment.onnx_agent import OnnxAgent, resize_images
from pr2l.encoders import Pixels
from pr2l.errors import Pr2lError
from pr2l.policies import CNNPolicy, DreamerPolicy, PDiTPolicy, TransformerPolicy
from pr2l.policies.normalizers import Moments
from tests.support.action_envs import DialEnv
from tests.support.dreamer_runs import DREAMER_POLICY
from tests.support.fake_envs import ColorEnv, MultiDiscreteEnv
from tests.support.student_runs import create_pixel_agent

SMALL_CNN = partial(CNNPolicy, channels=4, summary_size=16)


@pytest.mark.parametrize("frame_size", [(256, 256), (120, 160), (96, 96), (33, 50), (481, 97)])
def test_resize_equals_the_pixels_encoder(frame_size):
    frames = np.random.default_rng(0).integers(256, size=(2, *frame_size, 3), dtype=np.uint8)
    expected = Pixels((96, 64))(frames).tokens[:, :, 0]
    differences = (resize_images(torch.from_numpy(frames), 96, 64).flatten(2) - expected).abs()
    assert differences.max() <= 1
    assert differences.mean() < 1e-3


def test_recurrent_agent_with_cameras_extras_and_bounded_chunks_equals_onnx_over_an_episode():
    observation_space = spaces.Dict(
        rgb=spaces.Box(0, 255, (2, 40, 56, 3), np.uint8),
        wrist=spaces.Box(0, 255, (2, 32, 24), np.uint8),
        heading=spaces.Box(-180, 180, (1,)),
        reading=spaces.Box(900, 1100, (2,)),
        mode=spaces.MultiDiscrete([2, 3], start=[5, 0]),
        seed=0,
    )
    agent = create_pixel_agent(
        SimpleNamespace(observation_space=observation_space, action_space=DialEnv.action_space),
        partial(SMALL_CNN, lstm_size=4, lstm_layers=2),
        spec_settings={"angles": ["heading"], "scales": {"heading": np.pi / 180}, "stack_size": 2},
        action_chunk_size=2,
        normalized_extras=["reading"],
    )
    agent.policy.set_data_statistics(
        Moments(torch.tensor([40.0, 5]), torch.tensor([20.0, 1])),
        Moments(torch.full([9], 1000.0), torch.full([9], 50.0)),
    )
    module = OnnxAgent(agent)
    model = convert_to_onnx(module)
    session = onnxruntime.InferenceSession(model)
    state = np.zeros(16, np.float32)
    all_actions = []
    for _ in range(100):
        observation = observation_space.sample()
        actions, state = session.run(None, {**observation, "recurrent_state": state})
        np.testing.assert_allclose(actions, [agent.act(observation), agent.act(observation)], atol=1e-3)
        all_actions.append(actions)
    assert np.min(all_actions, axis=(0, 1))[1] == 5
    assert np.max(all_actions) == pytest.approx(40.1)

    for mode in ([4, 0], [5, 3]):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {**observation, "recurrent_state": state, "mode": np.array(mode)})
    verify_model(model, module, agent)
    agent.policy.action_normalizer.center += 1
    with pytest.raises(Pr2lError, match="differs from CNNPolicy"):
        verify_model(model, module, agent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "create_policy", "settings"),
    [
        (MultiDiscreteEnv(), SMALL_CNN, {"greedy": False}),
        (ColorEnv(), partial(DreamerPolicy, **DREAMER_POLICY["init_args"]), {}),
        (ColorEnv(), partial(PDiTPolicy, width=8, feedforward=8, layers=1, mission_key=None), {}),
        (ColorEnv(), partial(TransformerPolicy, width=8, feedforward=8), {}),
        (DialEnv(), SMALL_CNN, {"action_head": {"name": "flow", "hidden_size": 8, "step_count": 2}}),
        (DialEnv(), SMALL_CNN, {"action_head": {"name": "squashed_gaussian"}, "greedy": False}),
    ],
    ids=["sampled", "dreamer", "pdit", "transformer", "flow", "sac"],
)
def test_other_policies_and_heads_equal_onnx(env, create_policy, settings):
    agent = create_pixel_agent(env, create_policy, **settings)
    module = OnnxAgent(agent)
    model = convert_to_onnx(module)
    verify_model(model, module, agent)
    input_names = [entry.name for entry in onnxruntime.InferenceSession(model).get_inputs()]
    assert input_names == [entry["name"] for entry in module.inputs]
    assert ("action_noise" in input_names) == bool(settings)
