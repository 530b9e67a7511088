"""Conversion of observations and actions between an environment's spaces and a policy's format."""

import numpy as np
import pytest
from gymnasium import spaces

from pr2l.envs.spec import RENDER_KEY, EnvSpec
from pr2l.errors import InputError
from tests.support.fake_envs import FRAME_SPACE, MultiDiscreteEnv, render_color_frame

ACTION_SPACE = spaces.Discrete(3)


@pytest.mark.parametrize(
    ("space", "convert"),
    [
        (FRAME_SPACE, lambda rgb: rgb),
        (spaces.Box(0, 255, (3, 36, 36), np.uint8), lambda rgb: rgb.transpose(2, 0, 1)),
        (spaces.Box(0, 1, (36, 36, 3)), lambda rgb: rgb / 255),
        (
            spaces.Box(0, 255, (36, 36, 4), np.uint8),
            lambda rgb: np.dstack([rgb, np.full_like(rgb[..., :1], 255)]),
        ),
    ],
    ids=["plain", "channels first", "floats", "alpha"],
)
def test_images_are_converted_to_uint8_rgb(space, convert):
    rgb = render_color_frame(1, 200)
    observation = EnvSpec.from_spaces(space, ACTION_SPACE).convert_observation(convert(rgb), {})
    np.testing.assert_array_equal(observation.rgb, rgb)


def test_extras_keep_numbers_and_one_hot_encode_categories():
    space = spaces.Dict(rgb=FRAME_SPACE, goal=spaces.Discrete(3, start=1), pose=spaces.Box(-9, 9, (2,)))
    observation = EnvSpec.from_spaces(space, ACTION_SPACE).convert_observation(
        {"rgb": render_color_frame(0), "goal": 3, "pose": np.array([0.5, -2])},
        {"target": "cow", "ignored": [1]},
    )
    assert observation.extras.tolist() == [0, 0, 1, 0.5, -2]
    assert observation.fields == {"goal": "3", "target": "cow"}


def test_state_vector_is_ignored_unless_listed_in_extras():
    state_space = spaces.Box(-1, 1, (4,))
    env_spec = EnvSpec.from_spaces(state_space, ACTION_SPACE)
    assert (env_spec.image_key, env_spec.extras_size) == (RENDER_KEY, 0)
    assert EnvSpec.from_spaces(state_space, ACTION_SPACE, extras=["observation"]).extras_size == 4


def test_action_indices_are_offset_by_the_start_of_the_action_space():
    env_spec = EnvSpec.from_spaces(MultiDiscreteEnv.observation_space, MultiDiscreteEnv.action_space)
    assert env_spec.to_env_action([2, 1]).tolist() == [2, 6]
    assert env_spec.from_env_actions([[2, 6], [0, 5]]).tolist() == [[2, 1], [0, 0]]
    assert EnvSpec.from_spaces(FRAME_SPACE, spaces.Discrete(3, start=-1)).to_env_action([0]) == -1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FRAME_SPACE, spaces.MultiBinary(2)), "needs Discrete, MultiDiscrete or Box actions"),
        ((FRAME_SPACE, spaces.Box(0, 5, (2,), np.int64)), "use MultiDiscrete for integers"),
        (
            (spaces.Dict({"a.b": FRAME_SPACE, "a": spaces.Dict(b=FRAME_SPACE)}), ACTION_SPACE),
            "two entries .* key 'a.b'",
        ),
        ((spaces.Dict(rgb=FRAME_SPACE), ACTION_SPACE, "rbg"), "'rbg' is not an image"),
        ((spaces.Dict(rgb=FRAME_SPACE), ACTION_SPACE, None, ["pose"]), "env.extras names 'pose'"),
        ((spaces.Dict(rgb=FRAME_SPACE), ACTION_SPACE, None, None, ["yaw"]), "env.angles names 'yaw'"),
        ((spaces.Dict(rgb=FRAME_SPACE), ACTION_SPACE, None, None, [], {"yaw": 2}), "env.scales names 'yaw'"),
    ],
)
def test_unsupported_spaces_and_unknown_keys_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        EnvSpec.from_spaces(*arguments)
