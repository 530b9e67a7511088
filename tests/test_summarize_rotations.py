"""The script that pools the results of a grid over its rotations, on results that are counted by hand."""

import json
from pathlib import Path

import pytest

from scripts import summarize_rotations


def write_results(arm, rotation, seed, **successes_by_goal):
    rows = [
        {"goal": goal, "success": bool(success)}
        for goal, successes in successes_by_goal.items()
        for success in successes
    ]
    path = Path(f"grid/{arm},rotation={rotation}/seed-{seed}/results.json")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"rows": rows}))


def test_success_is_pooled_over_rotations_and_seeds(capsys):
    for seed in range(2):
        write_results("pr2l", 0, seed, bed=[1, 1, 1, 1], sofa=[1, 1, 1, seed])
        write_results("pr2l", 1, seed, plant=[1, 0, 0, 0], chair=[1, 1, 1, 1 - seed])
        write_results("image_encoder", 0, seed, bed=[1, 0, 0, 0], sofa=[1, 0, 0, 0])
        write_results("image_encoder", 1, seed, plant=[1, 0, 0, 0], chair=[1, 0, 0, 0])
    summarize_rotations.main(["grid"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "image_encoder, 2 seeds: 0.25 (0.25 to 0.25)"
    # 24 of the 32 episodes succeed.
    assert lines[4].startswith("pr2l, 2 seeds: 0.75 (0.")
    assert lines[5] == "  by rotation: 0.94, 0.56"
    assert lines[6].startswith("  lowest goals: plant 0.25, ")
    assert lines[7].startswith("  divided by image_encoder: 3.00 (")


def test_missing_rotation_is_rejected(capsys):
    write_results("image_encoder", 0, 0, bed=[1])
    write_results("image_encoder", 1, 0, plant=[0])
    write_results("pr2l", 0, 0, bed=[1])
    with pytest.raises(SystemExit):
        summarize_rotations.main(["grid"])
    assert "['pr2l'] lacks the results of a rotation" in capsys.readouterr().err
