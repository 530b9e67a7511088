import json
import random
from dataclasses import asdict

import numpy as np
import pytest
from gymnasium import spaces

from pr2l.envs.spec import EnvSpec
from pr2l.errors import InputError
from tests.support.fake_envs import FRAME_SPACE

# An asymmetric range, two half-infinite ones, and one that is unbounded in practice.
LOW = np.array([[0.1, 5], [-np.inf, -3e38]])
HIGH = np.array([[0.7, np.inf], [-2, 3e38]])
SPACE = spaces.Box(LOW, HIGH, dtype=np.float64)


def create_spec(action_space=SPACE):
    """Return the spec as it is read from a stored file, which must be standard JSON."""
    stored = json.dumps(asdict(EnvSpec.from_spaces(FRAME_SPACE, action_space)), allow_nan=False)
    return EnvSpec(**json.loads(stored))


def test_action_is_clipped_to_an_element_of_the_space():
    action = create_spec().to_env_action([1, 0, 0, 123])
    assert action in SPACE
    assert (action.dtype, action.tolist()) == (np.float64, [[0.7, 5], [-2, 123]])
    scalar_space = spaces.Box(-1, 1, ())
    assert create_spec(scalar_space).to_env_action([3]) in scalar_space


def test_nominal_range_has_a_width_of_two_where_a_bound_is_infinite():
    env_spec = create_spec()
    np.testing.assert_allclose(
        env_spec.box_actions.compute_nominal_range(), [[0.4, 6, -3, 0], [0.3, 1, 1, 1]]
    )
    assert not env_spec.has_finite_bounds
    rng = random.Random(0)
    samples = np.array([env_spec.box_actions.sample_action(rng) for _ in range(1000)])
    np.testing.assert_allclose(
        [samples.min(0), samples.max(0)], [[0.1, 5, -4, -1], [0.7, 7, -2, 1]], atol=0.02
    )


def test_recorded_actions_may_exceed_a_bound_only_by_rounding():
    env_spec = create_spec()
    recorded = np.float32([[[0.7, 5], [-2, 9]]])
    assert env_spec.from_env_actions(recorded).tolist() == recorded.reshape(1, 4).tolist()
    with pytest.raises(InputError, match=r"action 1 has 4 in dimension 1, outside .* \[5, inf\]"):
        env_spec.from_env_actions([[0.5, 6, -3, 0], [0.5, 4, -3, 0]])
    assert env_spec.from_env_actions([[0.5, 4, -3, 0]], clip=True).tolist() == [[0.5, 5, -3, 0]]
    with pytest.raises(InputError, match="must hold finite"):
        env_spec.from_env_actions([[0.5, np.nan, -3, 0]], clip=True)
    with pytest.raises(InputError, match="each action must be 4 numbers"):
        env_spec.from_env_actions([[0.5, 6]])


def test_only_a_space_without_bounds_fits_one_with_other_bounds():
    unbounded = create_spec(spaces.Box(-np.inf, np.inf, (2, 2)))
    unbounded.require_same_inputs(create_spec(), "the environment")
    create_spec().require_same_inputs(unbounded, "the data")
    assert unbounded.fill_missing_bounds(create_spec()) == create_spec()
    for other_space in (spaces.Box(-1, 1, (2, 2)), spaces.MultiDiscrete([[2, 2], [2, 2]])):
        with pytest.raises(InputError, match="action bounds"):
            create_spec().require_same_inputs(create_spec(other_space), "the environment")
