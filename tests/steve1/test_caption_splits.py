"""A prior is never tested on the clips that it trained on."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pr2l import cli
from pr2l.errors import InputError
from pr2l.steve1.caption_sources import read_pairs_file
from pr2l.steve1.caption_splits import assign_split
from tests.support.runs import assert_bit_equal, build_fit_arguments, load_run_checkpoint, load_run_weights
from tests.support.steve1_runs import write_prior_config


def write_pairs(clip_indices):
    """Write a caption for each index. The red channel of a clip is its index."""
    for index in clip_indices:
        Image.new("RGB", (2, 2), (index, 0, 0)).save(f"{index}.png")
    rows = [json.dumps({"text": "red", "clip": f"{index}.png"}) + "\n" for index in clip_indices]
    Path("pairs.jsonl").write_text("".join(rows))


def get_clip_indices(command, split):
    return [round(64 * float(visual[0])) for _, visual in command.datamodule.get_split(split)]


def fit_prior(*options, run="run"):
    write_prior_config(pairs="pairs.jsonl")
    return cli.run(build_fit_arguments("--model.epochs=1", *options, run=run, config="prior.yaml"))


def get_tested_indices():
    return get_clip_indices(cli.run(["test", "--ckpt_path=run/last.ckpt"]), "test")


def write_version_1_run(clip_indices):
    """Write a checkpoint without splits, and return the test and training clips that version 1 chose."""
    write_pairs(clip_indices)
    fit_prior()
    clips = list(dict.fromkeys(clip_indices))
    clips = [clips[index] for index in np.random.default_rng(0).permutation(len(clips))]
    held_out_count = len(clips) // 10
    training_clips = clips[2 * held_out_count :]
    stored = load_run_checkpoint()
    del stored["CaptionedClips"]
    stored["pr2l"]["examples"] = sum(map(clip_indices.count, training_clips))
    torch.save(stored, "run/last.ckpt")
    return clips[:held_out_count], training_clips


@pytest.mark.parametrize("held_out", [0.01, 0.1, 0.4])
def test_splits_have_the_requested_proportions_for_every_template(held_out):
    splits = [assign_split(index, held_out, []) for index in range(10_000)]
    for template_index in range(5):
        counts = Counter(splits[template_index::5])
        assert [counts["test"], counts["validation"]] == pytest.approx([2000 * held_out] * 2, abs=4)


def test_pairs_from_pandas_and_macos_are_read():
    Image.new("RGB", (2, 2), "red").save("caf\u00e9.png")
    rows = [{"text": "red", "clip": "cafe\u0301.png", "end": end} for end in (0.0, float("nan"))]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    clips = read_pairs_file(Path("pairs.jsonl"), clip_length=1)
    assert [clip.read()[0][0, 0].tolist() for clip in clips] == [[255, 0, 0], [255, 0, 0]]


def test_appended_captions_do_not_move_a_clip_to_another_split():
    write_pairs(range(40))
    before = fit_prior()
    write_pairs(range(63))
    after = fit_prior(run="after")
    for split in ("train", "validation", "test"):
        expected = get_clip_indices(before, split)
        assert [index for index in get_clip_indices(after, split) if index < 40] == expected


def test_checkpoint_keeps_its_splits_when_captions_are_inserted_and_reordered():
    write_pairs(range(40))
    command = fit_prior()
    write_pairs([*range(50, 57), *reversed(range(40))])
    assert [index for index in get_tested_indices() if index < 40] == get_clip_indices(command, "test")
    tuned = fit_prior("--model.init_from=run/last.ckpt", run="tuned")
    assert set(get_clip_indices(tuned, "train")) >= set(get_clip_indices(command, "train"))


def test_resume_is_exact_and_rejects_an_edited_caption():
    write_pairs(range(20))
    fit_prior("--model.epochs=2", run="uninterrupted")
    fit_prior()
    fit_prior("--model.epochs=2", "--ckpt_path=last")
    assert_bit_equal(load_run_weights(), load_run_weights("uninterrupted"))
    Path("pairs.jsonl").write_text(Path("pairs.jsonl").read_text().replace("red", "blue"))
    with pytest.raises(InputError, match="training data has changed"):
        fit_prior("--model.epochs=3", "--ckpt_path=last")


@pytest.mark.parametrize(
    ("clip_indices", "appended"),
    [
        (list(range(45)), list(range(45, 60))),
        # 58 and 60 clips both give 48 training clips.
        (list(range(58)), [58, 59]),
        ([*range(45), *range(0, 45, 3)], [1, 2, 45, 45, *range(46, 60)]),
    ],
)
def test_version_1_prior_is_not_tested_on_its_training_clips(clip_indices, appended):
    test_clips, training_clips = write_version_1_run(clip_indices)
    assert list(dict.fromkeys(get_tested_indices())) == test_clips
    write_pairs([*clip_indices, *appended])
    os.utime("run/last.ckpt", (0, 0))
    assert not set(get_tested_indices()) & set(training_clips)


def test_version_1_prior_resumes_on_its_own_training_clips():
    _, training_clips = write_version_1_run(list(range(30)))
    assert get_clip_indices(fit_prior("--model.epochs=2", "--ckpt_path=last"), "train") == training_clips


def test_version_1_prior_is_not_tested_after_clips_were_removed():
    write_version_1_run(list(range(30)))
    write_pairs(range(20))
    with pytest.raises(InputError, match="cannot be kept out of the test"):
        get_tested_indices()
    Path("pairs.jsonl").rename("new.jsonl")
    cli.run(["test", "--ckpt_path=run/last.ckpt", "--data.pairs=new.jsonl"])
