from collections import Counter
from contextlib import closing
from itertools import combinations

import pytest
from gymnasium.utils.env_checker import check_env
from scipy.stats import binomtest

from pr2l.envs.house.exhibits import EXHIBIT_FACTORIES
from pr2l.envs.house.object_choice import CHOOSE, TURN, ObjectChoice, get_split_kinds
from pr2l.envs.splits import SPLITS
from pr2l.errors import InputError


@pytest.fixture(scope="module")
def env():
    with closing(ObjectChoice("test", variant_count=2, image_size=(16, 16))) as env:
        yield env


def collect_infos(env, seed):
    """Return the info of each of the four views of an episode."""
    return [env.reset(seed=seed)[1], *(env.step(TURN)[4] for _ in range(3))]


def test_env_passes_gymnasium_checker(env):
    check_env(env, skip_render_check=True)


@pytest.mark.parametrize("rotation", range(3))
def test_splits_partition_the_kinds(rotation):
    kinds_by_split = [get_split_kinds(split, rotation) for split in SPLITS]
    assert [len(kinds) for kinds in kinds_by_split] == [12, 6, 6]
    assert set().union(*kinds_by_split) == set(EXHIBIT_FACTORIES)


def test_test_kinds_are_in_no_other_test_split_and_no_validation_split():
    validation_kinds = {kind for rotation in range(3) for kind in get_split_kinds("validation", rotation)}
    test_kinds = [set(get_split_kinds("test", rotation)) for rotation in range(3)]
    assert all(first.isdisjoint(second) for first, second in combinations([validation_kinds, *test_kinds], 2))


def test_episode_shows_four_kinds_of_its_split_and_one_is_the_goal(env):
    for seed in range(50):
        infos = collect_infos(env, seed)
        kinds = [info["visible_kind"] for info in infos]
        assert len(set(kinds)) == 4
        assert set(kinds) <= set(get_split_kinds("test", 0))
        assert infos[0]["goal"] in kinds
        assert [info["target_visible"] for info in infos] == [kind == infos[0]["goal"] for kind in kinds]


def test_expert_always_succeeds(env):
    for seed in range(50):
        env.reset(seed=seed)
        while env.expert_action() == TURN:
            assert env.step(TURN)[1:4] == (0, False, False)
        _, reward, terminated, _, info = env.step(CHOOSE)
        assert (reward, terminated, info["success"]) == (1, True, True)


def test_choosing_a_distractor_ends_the_episode_without_reward(env):
    if env.reset(seed=0)[1]["target_visible"]:
        env.step(TURN)
    _, reward, terminated, _, info = env.step(CHOOSE)
    assert (reward, terminated, info["success"]) == (0, True, False)


def test_turns_reveal_nothing_and_the_last_step_chooses_the_object_in_view(env):
    for seed in range(20):
        env.reset(seed=seed)
        steps = [env.step(TURN) for _ in range(16)]
        assert [step[1:4] for step in steps[:15]] == [(0, False, False)] * 15
        assert steps[15][1:4] == (steps[14][4]["target_visible"], True, False)


def test_no_cue_predicts_the_goal(env):
    view_counts = Counter()
    goal_counts = Counter()
    for seed in range(3000):
        infos = collect_infos(env, seed)
        kinds = [info["visible_kind"] for info in infos]
        for index, (kind, info) in enumerate(zip(kinds, infos, strict=True)):
            cues = [
                ("position", index),
                ("kind", kind),
                ("previous kind", kinds[index - 1]),
                ("alphabetical rank", sorted(kinds).index(kind)),
                ("is random_kind", kind == info["random_kind"]),
            ]
            view_counts.update(cues)
            if info["target_visible"]:
                goal_counts.update(cues)
    for cue, view_count in view_counts.items():
        assert binomtest(goal_counts[cue], view_count, 0.25).pvalue > 0.01 / len(view_counts), cue


def test_frame_depends_only_on_kind_and_variant(env):
    frames_by_kind = {kind: set() for kind in env.kinds}
    for seed in range(200):
        observation, info = env.reset(seed=seed)
        frames_by_kind[info["visible_kind"]].add(observation["rgb"].tobytes())
    for kind, frames in frames_by_kind.items():
        assert frames == {env.render_view(kind, variant_index).tobytes() for variant_index in range(2)}
        assert len(frames) == 2


def test_every_kind_has_a_distinct_frame(env):
    assert len({env.render_view(kind, 0).tobytes() for kind in EXHIBIT_FACTORIES}) == 24


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"rotation": 3}, "rotation must be 0, 1 or 2; got 3"),
        ({"split": "val"}, "split must be one of"),
        ({"variant_count": 0}, "variant_count"),
        ({"max_steps": 3}, "max_steps"),
    ],
)
def test_invalid_argument_is_rejected(kwargs, message):
    with pytest.raises(InputError, match=message):
        ObjectChoice(**kwargs)
