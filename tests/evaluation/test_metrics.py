"""Tests of the summaries of episodes."""

import math

import pytest

from pr2l.evaluation.metrics import summarize_by_goal, summarize_episodes


def create_row(success, episode_return=0.0, goal=None, **measures):
    return {"success": success, "return": episode_return, "length": 1, "goal": goal, "measures": measures}


def test_success_rate_has_wilson_interval():
    # Newcombe (1998), Statistics in Medicine 17, Table II.
    summary = summarize_episodes([create_row(True)] * 81 + [create_row(False)] * 182)
    assert summary["success_rate_interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_means_have_student_t_interval():
    summary = summarize_episodes([create_row(None, value, distance=2 * value) for value in (11, 12, 13)])
    margin = 4.3027 / 3**0.5
    assert summary["mean_return_interval"] == pytest.approx([12 - margin, 12 + margin], abs=1e-3)
    assert summary["mean_distance"] == 24


@pytest.mark.parametrize(
    ("values", "limits"),
    [
        ([0, 0, 1], (0, 1)),
        ([0.9, 1], (0, 1)),
        ([0, 0, 5], (0, math.inf)),
        ([-9, 0, 0], (-math.inf, 0)),
        ([1, 1, -1], (-1, 1)),
        ([500] * 19 + [100], (0, 500)),
        ([0] * 99 + [3], (0, 3)),
    ],
)
def test_intervals_stay_within_the_range_of_their_metric(values, limits):
    summary = summarize_episodes([create_row(None, value, spl=value) for value in values])
    for name in ("mean_return", "mean_spl"):
        low, high = summary[f"{name}_interval"]
        assert limits[0] <= low < sum(values) / len(values) < high <= limits[1]


def test_length_interval_starts_at_one_step():
    rows = [create_row(None) | {"length": length} for length in (1, 1, 9)]
    assert summarize_episodes(rows)["mean_length_interval"][0] == 1


def test_unreachable_episodes_are_counted_but_not_scored():
    unreachable = create_row(False, goal="bed") | {"goal_unreachable": True}
    summary = summarize_by_goal([create_row(True, goal="sofa"), unreachable])
    assert (summary["episodes"], summary["unreachable_episodes"], summary["success_rate"]) == (1, 1, 1)
    assert (summary["goals"]["bed"]["episodes"], summary["goals"]["bed"]["success_rate"]) == (0, None)


def test_success_rate_is_none_if_no_episode_reports_success():
    assert summarize_episodes([create_row(None)])["success_rate"] is None


def test_unreported_success_counts_as_failure_if_any_episode_reports_it():
    summary = summarize_by_goal(
        [create_row(True, goal="bed"), create_row(None, goal="bed"), create_row(None, goal="sofa")]
    )
    assert summary["success_rate"] == pytest.approx(1 / 3)
    assert {goal: goal_summary["success_rate"] for goal, goal_summary in summary["goals"].items()} == {
        "bed": 0.5,
        "sofa": 0,
    }
