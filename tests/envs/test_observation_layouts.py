"""Every entry of an observation reaches the policy, is listed as ignored, or is rejected by name."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given
from hypothesis import strategies as st

from pr2l.agent import encode_observations
from pr2l.encoders import FeatureExtractor, Pixels
from pr2l.envs.spec import EnvSpec
from pr2l.errors import InputError
from pr2l.policies.inputs import collate_observations

ACTION_SPACE = spaces.Discrete(3)
HEIGHT = 20
WIDTH = 24
# Four distinct RGB frames and four distinct gray ones, oldest first.
COLOR = np.random.default_rng(0).integers(255, size=(4, HEIGHT, WIDTH, 3), dtype=np.uint8)
GRAY = COLOR[..., 0]
GRAY_AS_RGB = GRAY[..., None].repeat(3, axis=-1)


def read_images(value, low=0, high=255, **settings):
    space = spaces.Box(low, high, value.shape, value.dtype)
    observation = EnvSpec.from_spaces(space, ACTION_SPACE, **settings).convert_observation(value, {})
    return np.stack(observation.images)


@pytest.mark.parametrize(
    ("value", "settings", "oldest_first"),
    [
        (GRAY, {}, GRAY_AS_RGB),
        (GRAY[:2], {}, GRAY_AS_RGB[:2]),
        (GRAY[..., None], {}, GRAY_AS_RGB),
        (GRAY[:3], {"stack_size": 3}, GRAY_AS_RGB[:3]),
        (GRAY[:3], {"image_layout": "gray_stack"}, GRAY_AS_RGB[:3]),
        (GRAY.transpose(1, 2, 0), {"image_layout": "gray_stack"}, GRAY_AS_RGB),
        (COLOR, {}, COLOR),
        (COLOR[:3], {"stack_size": 3}, COLOR[:3]),
        (COLOR.transpose(0, 3, 1, 2), {}, COLOR),
        (COLOR.reshape(2, 2, HEIGHT, WIDTH, 3), {}, COLOR),
        (np.concatenate(COLOR, axis=-1), {"image_layout": "color_stack"}, COLOR),
        (
            np.concatenate(COLOR.transpose(0, 3, 1, 2)),
            {"image_layout": {"observation": "color_stack"}},
            COLOR,
        ),
        (COLOR[0].astype(np.float32), {}, COLOR[:1]),
        (COLOR[0].astype(np.int64), {}, COLOR[:1]),
        (COLOR[0] / 127.5 - 1, {"low": -1, "high": 1}, COLOR[:1]),
        (COLOR[0].astype(np.uint16) * 257, {"high": 65_535}, COLOR[:1]),
        (GRAY[0] / 25.5, {"high": 10, "image_key": "observation"}, GRAY_AS_RGB[:1]),
        (np.dstack([COLOR[0], GRAY[1]]), {"image_layout": "image"}, COLOR[:1]),
    ],
)
def test_images_are_read_newest_first(value, settings, oldest_first):
    np.testing.assert_array_equal(read_images(value, **settings), oldest_first[::-1])


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        (GRAY.transpose(1, 2, 0), {}, r"'observation', of shape \(20, 24, 4\), is ambiguous"),
        (np.concatenate(COLOR[:3], axis=-1), {}, r"'observation', of shape \(20, 24, 9\), is ambiguous"),
        (np.zeros((32, 32, 32), np.uint8), {}, "is ambiguous"),
        (COLOR.transpose(1, 2, 3, 0), {}, "stacked frames first"),
        (GRAY, {"image_layout": "color_stack"}, "does not fit the 4 channels"),
        (GRAY, {"image_layout": {"rbg": "image"}}, r"image_layout names \['rbg'\]"),
        (GRAY[0] * 1.0, {"high": np.inf, "image_key": "observation"}, "needs finite bounds"),
        (COLOR[0] * 1.0, {"high": 1}, "between 0 and 1; got values from 0 to 254"),
        (np.zeros((65, HEIGHT, WIDTH, 3), np.uint8), {}, "64 images at most"),
    ],
)
def test_ambiguous_or_invalid_images_are_rejected_by_name(value, settings, message):
    with pytest.raises(InputError, match=message):
        read_images(value, **settings)


def test_description_lists_every_entry():
    image = spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
    space = spaces.Dict(
        rgb=batch_space(image, 2),
        hand=image,
        depth=spaces.Box(0, 10, (HEIGHT, WIDTH)),
        state=spaces.Tuple((spaces.Discrete(4), spaces.Box(0, 1, (3, 2)))),
        mission=spaces.Text(10),
    )
    assert EnvSpec.from_spaces(space, ACTION_SPACE).describe_inputs().splitlines() == [
        "The policy receives:",
        "  images: rgb (2 stacked frames), hand",
        "  numbers: state.0 (4), state.1 (6)",
        "  ignored: depth (not in env.image_key or env.extras)",
        "  ignored: mission (a Text is not numeric; a prompt can use text as {mission})",
    ]
    selected_spec = EnvSpec.from_spaces(space, ACTION_SPACE, ["hand", "render"], ["state.1"])
    assert selected_spec.image_counts == {"hand": 1, "render": 1}
    assert selected_spec.ignored.keys() == {"rgb", "depth", "state.0", "mission"}


def test_tuple_may_be_a_list_and_vector_may_be_a_tuple():
    space = spaces.Tuple((spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8), spaces.Box(0, 9, (2,))))
    observation = EnvSpec.from_spaces(space, ACTION_SPACE).convert_observation(
        [COLOR[0], (3, 4)], {"goal": {"name": "bed"}}
    )
    assert (observation.extras.tolist(), observation.fields["goal.name"]) == ([3, 4], "bed")


def create_image_space(shape, value_range):
    high, dtype = value_range
    return spaces.Box(0, high, shape, dtype)


IMAGE_SPACES = st.builds(
    create_image_space,
    st.sampled_from([(16, 18), (16, 18, 1), (16, 18, 3), (3, 16, 18), (2, 16, 18), (4, 16, 18)]),
    st.sampled_from([(255, np.uint8), (255, np.float32), (1, np.float32), (255, np.int64)]),
)
SMALL_SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
VECTOR_SPACES = st.one_of(
    SMALL_SHAPES.map(lambda shape: spaces.Box(-5, 5, shape)),
    SMALL_SHAPES.filter(len).map(spaces.MultiBinary),
    SMALL_SHAPES.filter(len).map(lambda shape: spaces.MultiDiscrete(np.full(shape, 3))),
    st.builds(spaces.Discrete, st.integers(2, 4), start=st.integers(-2, 2)),
)
NESTED_SPACES = st.recursive(
    IMAGE_SPACES | VECTOR_SPACES,
    lambda children: (
        st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["rgb", "a", "b.c"]), children, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


def generate_variants(space, value, rng):
    """Yield copies of `value` with one number changed: each leaf's first, its last and a random one."""
    if isinstance(space, spaces.Dict):
        for key in space:
            for variant in generate_variants(space[key], value[key], rng):
                yield value | {key: variant}
    elif isinstance(space, spaces.Tuple):
        for index, subspace in enumerate(space):
            for variant in generate_variants(subspace, value[index], rng):
                yield (*value[:index], variant, *value[index + 1 :])
    else:
        for index in (0, -1, rng.integers(np.size(value))):
            variant = np.array(value)
            original = variant.flat[index]
            if isinstance(space, spaces.Box):
                low = space.low.flat[index]
                high = space.high.flat[index]
                variant.flat[index] = low if original > (float(low) + float(high)) / 2 else high
            else:
                start = np.ravel(getattr(space, "start", 0))[0]
                variant.flat[index] = start + (original == start)
            yield variant


@given(IMAGE_SPACES, NESTED_SPACES, st.sampled_from([None, 2, 3]), st.booleans())
def test_changing_any_entry_changes_the_policy_input(image_space, other_space, stack_size, is_tuple):
    space = spaces.Dict(camera=image_space, other=other_space)
    if is_tuple:
        space = spaces.Tuple((other_space, image_space))
    space = batch_space(space, stack_size) if stack_size else copy.deepcopy(space)
    space.seed(0)
    env_spec = EnvSpec.from_spaces(space, ACTION_SPACE, stack_size=stack_size)
    feature_extractor = FeatureExtractor(Pixels((16, 18)), None)

    def get_policy_input(value):
        encoded_observations = encode_observations(
            feature_extractor, [env_spec.convert_observation(value, {})]
        )
        inputs = collate_observations(encoded_observations, torch.zeros(1, 1, dtype=torch.bool))
        return torch.cat([inputs["tokens"].flatten().cpu(), inputs["extras"].flatten()])

    value = space.sample()
    original = get_policy_input(value)
    assert env_spec.ignored == {}
    for variant in generate_variants(space, value, np.random.default_rng(0)):
        assert not torch.equal(get_policy_input(variant), original)
