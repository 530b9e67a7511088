"""Tests of `pr2l import lerobot`."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from pr2l import cli
from pr2l.data.importers.lerobot.tables import EpisodeTable
from pr2l.encoders.loading import hub
from pr2l.errors import InputError
from tests.support.robot_datasets import (
    FRONT_KEY,
    LEROBOT_SAMPLE,
    WRIST_KEY,
    copy_lerobot_sample,
    decode_video,
    draw_frames,
    edit_columns,
    edit_info,
    encode_image,
    encode_video,
    get_v2_data_path,
    get_v2_video_path,
    write_lerobot_v2,
)
from tests.support.robot_recordings import write_cloning_config
from tests.support.runs import build_fit_arguments, run_evaluation

COMMIT = "1" * 40


@pytest.fixture
def import_lerobot(run_import):
    return partial(run_import, "lerobot")


def list_source_episodes(store):
    return [entry["origin"]["episode"] for entry in store.entries]


def decode_camera(trajectory, image_index=0):
    return np.stack([trajectory.decode_frame(step, image_index) for step in range(len(trajectory.actions))])


def assert_equal_to_upstream(store):
    with np.load(LEROBOT_SAMPLE / "expected.npz") as expected:
        assert list(store.env_spec.image_counts) == [FRONT_KEY, "observation.images.side", WRIST_KEY]
        for image_index, key in enumerate(store.env_spec.image_counts):
            frames = np.concatenate([decode_camera(trajectory, image_index) for trajectory in store])
            np.testing.assert_array_equal(frames, expected[key])
        for name, key in (("actions", "action"), ("extras", "observation.state"), ("rewards", "next.reward")):
            values = np.concatenate([getattr(trajectory, name) for trajectory in store])
            np.testing.assert_array_equal(values, expected[key])
        tasks = [fields["task"] for index in range(len(store)) for fields in store.read_fields(index)]
        assert tasks == expected["task"].tolist()
        assert [entry["steps"] for entry in store.entries] == np.bincount(expected["episode_index"]).tolist()


def test_version_3_equals_what_the_lerobot_package_reads(import_lerobot, caplog):
    store = import_lerobot(LEROBOT_SAMPLE / "dataset")
    assert_equal_to_upstream(store)
    assert all(list(trajectory.videos) == [0, 1] for trajectory in store)
    assert "observation.environment_state: not in --extras" in caplog.text


def test_version_3_accepts_an_unnamed_task_index_and_a_wrong_data_file_index(import_lerobot):
    root = copy_lerobot_sample()
    tasks_path = root / "meta/tasks.parquet"
    edit_columns(tasks_path, __index_level_0__=parquet.read_table(tasks_path)["task"], task=None)
    edit_columns(root / "meta/episodes/chunk-000/file-001.parquet", **{"data/file_index": [0.0]})
    assert_equal_to_upstream(import_lerobot(root))


def test_version_2_keeps_videos_and_image_files(import_lerobot):
    root = write_lerobot_v2()
    store = import_lerobot(root)
    assert not np.isfinite(store.env_spec.box_actions.high).any()
    for index, trajectory in enumerate(store):
        states = [[index, step] for step in range((4, 3, 5)[index])]
        np.testing.assert_array_equal(trajectory.extras, states)
        np.testing.assert_array_equal(trajectory.labels, np.negative(states))
        np.testing.assert_array_equal(decode_camera(trajectory), decode_video(get_v2_video_path(root, index)))
        cells = parquet.read_table(get_v2_data_path(root, index))[WRIST_KEY].to_pylist()
        assert trajectory.additional_images == [cell["bytes"] for cell in cells]
        assert trajectory.fields[-1] == {"task": ["lift the cube", "push the crêpe"][index % 2]}


def test_version_2_selects_frames_by_timestamp_if_the_video_has_more_frames(import_lerobot):
    root = write_lerobot_v2(lengths=[4])
    encode_video(get_v2_video_path(root, 0), draw_frames(9))
    edit_columns(get_v2_data_path(root, 0), timestamp=[0.1, 0.29, 0.31, 0.7])
    expected = decode_video(get_v2_video_path(root, 0))[[1, 3, 3, 7]]
    np.testing.assert_array_equal(decode_camera(import_lerobot(root)[0]), expected)


def test_options_select_columns_episodes_bounds_and_task(import_lerobot):
    store = import_lerobot(
        write_lerobot_v2(),
        *("--image_key", WRIST_KEY, "--extras", "--episodes", "0", "2-2", "--task", "wave"),
        *("--action_key", "observation.state", "--action_key", "action"),
        *("--action_low", "-9", "--action_high", "9", "9", "1", "1"),
    )
    assert list_source_episodes(store) == [0, 2]
    assert (store.env_spec.image_counts, store.env_spec.extras_size) == ({WRIST_KEY: 1}, 0)
    assert store.env_spec.box_actions.high.tolist() == [9, 9, 1, 1]
    assert (store[1].actions[3], store[1].fields[3]) == ([2, 3, -2, -3], {"task": "wave"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--image_key=top"], f"--image_key cannot be 'top'.*choose from {FRONT_KEY}, {WRIST_KEY}"),
        (["--extras", WRIST_KEY], "--extras cannot be .*choose from observation.state, action"),
        (["--episodes", "1-7"], "--episodes names 7; the episodes are 0-2"),
        (["--action_low", "0", "0", "0"], "--action_low needs 1 or 2 numbers; got 3"),
        (["--action_low", "1", "--action_high", "0"], "must be below --action_high"),
        (["--action_low", "-1"], "cannot import episode 0: .*outside"),
        (["--revision=main"], "is a local path"),
    ],
)
def test_invalid_option_is_rejected(options, message, import_lerobot):
    with pytest.raises(InputError, match=message):
        import_lerobot(write_lerobot_v2(), *options)


def test_skipped_columns_and_episodes_are_named(import_lerobot, caplog):
    root = write_lerobot_v2(lengths=[2] * 5)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    features["top"] = {"dtype": "video", "shape": [32, 32, 3]}
    features["depth"] = {"dtype": "video", "shape": [32, 32, 1], "info": {"video.is_depth_map": True}}
    features["effort"] = {"dtype": "float32", "shape": [2]}
    features["operator"] = {"dtype": "string", "shape": [1]}
    edit_info(root, features=features)
    for index in range(5):
        edit_columns(get_v2_data_path(root, index), operator=["Ada"] * 2, battery=[1.0, 0.9])
    get_v2_data_path(root, 0).unlink()
    get_v2_video_path(root, 2).unlink()
    get_v2_video_path(root, 3).unlink()
    store = import_lerobot(root)
    assert list_source_episodes(store) == [1, 4]
    assert store[0].fields[0]["operator"] == "Ada"
    for line in (
        "columns top: there are no video files",
        "columns depth: depth maps are not supported",
        "columns effort: not in the data files",
        "columns battery: not listed in meta/info.json",
        "episodes 0: they have no data file",
        f"episodes 2-3: they have no video file of {FRONT_KEY}",
    ):
        assert line in caplog.text
    with pytest.raises(InputError, match=r"--image_key cannot be 'top' .there are no video files"):
        import_lerobot(root, "--image_key=top")


CORRUPTIONS = {
    "not a Parquet file": lambda root: get_v2_data_path(root, 1).write_text("version https://git-lfs"),
    "not a video": lambda root: get_v2_video_path(root, 1).write_text("version https://git-lfs"),
    "no frame within 0.050 s of 0.200 s": lambda root: encode_video(
        get_v2_video_path(root, 1), draw_frames(2)
    ),
    "finite": lambda root: edit_columns(get_v2_data_path(root, 1), action=[[0.0, None]] * 3),
    "same count": lambda root: edit_columns(get_v2_data_path(root, 1), action=[[0.0], [0.0, 1.0], [0.0]]),
    "lacks the columns action": lambda root: edit_columns(get_v2_data_path(root, 1), action=None),
    "no task with task_index 7": lambda root: edit_columns(get_v2_data_path(root, 1), task_index=[7] * 3),
    "is 3, but it has 4 rows": lambda root: shutil.copy(get_v2_data_path(root, 0), get_v2_data_path(root, 1)),
    "not an image": lambda root: edit_columns(
        get_v2_data_path(root, 1), **{WRIST_KEY: [{"bytes": b"?"}] * 3}
    ),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_corrupt_episode_stops_the_import_unless_it_is_skipped(message, import_lerobot, caplog):
    root = write_lerobot_v2()
    CORRUPTIONS[message](root)
    with pytest.raises(InputError, match=f"cannot import episode 1: .*{message}.*--skip_corrupt"):
        import_lerobot(root)
    assert list_source_episodes(import_lerobot(root, "--skip_corrupt")) == [0, 2]
    assert "Skipped the episodes 1: they are corrupt" in caplog.text


def test_repeated_import_adds_new_episodes_and_rejects_changed_ones(import_lerobot):
    first_path = import_lerobot(write_lerobot_v2(lengths=[4, 3])).get_trajectory_path(0)
    modification_time = first_path.stat().st_mtime_ns
    root = write_lerobot_v2()
    assert import_lerobot(root).digest == import_lerobot(root, output_directory="uninterrupted").digest
    assert first_path.stat().st_mtime_ns == modification_time
    with pytest.raises(InputError, match="holds episode 1, which this import lacks"):
        import_lerobot(root, "--episodes=0")
    edit_columns(get_v2_data_path(root, 2), action=[[0.0, 0.0]] * 5)
    with pytest.raises(InputError, match="holds episode 2 with other contents"):
        import_lerobot(root)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_path": "../outside/{episode_index}.parquet"}, "which is outside"),
        ({"video_path": "{video_key}/../../outside.mp4"}, "which is outside"),
        ({"video_path": "..\\outside.mp4"}, "which is outside"),
        ({"features": {"../../outside": {"dtype": "video"}}}, "which is outside"),
        ({"data_path": "{name}.parquet"}, "unknown field {name}"),
        ({"data_path": "{episode_index.__class__}"}, "no data files, such as {episode_index.__class__}"),
        ({"codebase_version": "v1.6"}, "expected v2 or v3"),
        ({"storage_format": "lance"}, "only Parquet"),
        ({"fps": 0}, "fps in .* must be a positive number"),
        ({"features": {"action": {}}}, "lacks the entry 'dtype'"),
        ({"features": {"action": {"dtype": "float32", "shape": [2]}}}, "holds no images"),
    ],
)
def test_invalid_metadata_is_rejected(changes, message, import_lerobot):
    root = write_lerobot_v2(lengths=[2])
    edit_info(root, **changes)
    with pytest.raises(InputError, match=message):
        import_lerobot(root)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"length": 2', '"length": null', "the length of episode 0 must be a non-negative integer; got None"),
        ('"length": 2', '"length": 2,', "line 1 of source/meta/episodes.jsonl is not JSON"),
        ('"episode_index": 1', '"episode_index": 0', "lists episode 0 twice"),
    ],
)
def test_invalid_episode_list_is_rejected(old_text, new_text, message, import_lerobot):
    path = write_lerobot_v2(lengths=[2, 1]) / "meta/episodes.jsonl"
    path.write_text(path.read_text().replace(old_text, new_text))
    with pytest.raises(InputError, match=message):
        import_lerobot("source")


def test_json_lines_may_have_a_byte_order_mark_blank_lines_and_no_final_newline(import_lerobot):
    path = write_lerobot_v2(lengths=[2, 1]) / "meta/episodes.jsonl"
    path.write_text("\r\n\r\n".join(path.read_text().splitlines()), encoding="utf-8-sig")
    assert len(import_lerobot("source")) == 2


def test_absolute_paths_and_links_do_not_lead_outside_the_data_set(import_lerobot):
    root = write_lerobot_v2(lengths=[1])
    image_file = encode_image(draw_frames(1)[0])
    for path in (root / "inside.png", Path("outside.png")):
        path.write_bytes(image_file)
    (root / "link.png").symlink_to(Path("outside.png").absolute())

    def import_image(path):
        edit_columns(get_v2_data_path(root, 0), **{WRIST_KEY: [{"bytes": None, "path": path}]})
        return import_lerobot(root)

    for path in ("../outside.png", str(Path("outside.png").absolute()), "link.png"):
        with pytest.raises(InputError, match=r"outside (source|the data set)"):
            import_image(path)
    assert import_image("inside.png")[0].additional_images == [image_file]
    (root / "videos").rename("videos")
    (root / "videos").symlink_to(Path("videos").absolute())
    with pytest.raises(InputError, match=r"is a link to .* outside the data set"):
        import_lerobot(root, "--skip_corrupt")


def write_hub_cache(cache_directory, revision):
    """Cache the sample as `huggingface_hub` does, with the videos in the blobs that repositories share."""
    repository = Path(cache_directory, "datasets--me--sample").absolute()
    snapshot = copy_lerobot_sample(repository / "snapshots" / COMMIT)
    for directory in (repository / "blobs", repository / "refs", repository.parent / "blobs"):
        directory.mkdir()
    (repository / "refs" / revision).write_text(COMMIT)
    for index, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        blob = path.rename(repository / "blobs" / str(index))
        path.symlink_to(blob)
        if path.suffix == ".mp4":
            blob.symlink_to(blob.rename(repository.parent / "blobs" / blob.name))


@pytest.mark.parametrize(("cache_directory", "revision"), [("hub", "main"), ("lerobot/hub", "v3.0")])
def test_hub_name_is_read_from_the_cache(cache_directory, revision, import_lerobot):
    write_hub_cache(cache_directory, revision)
    options = [] if revision == "main" else ["--revision", revision]
    assert_equal_to_upstream(import_lerobot("me/sample", *options))
    with pytest.raises(InputError, match="cannot find the data set 'me/other': it is not a directory"):
        import_lerobot("me/other")


def test_only_the_selected_files_are_downloaded_from_the_commit_of_the_metadata(import_lerobot, monkeypatch):
    write_hub_cache("hub", "main")
    requests = []
    snapshot_download = hub.snapshot_download

    def record_request(repository, **options):
        requests.append((options["revision"], options["allow_patterns"]))
        return snapshot_download(repository, **options)

    monkeypatch.setattr(hub, "snapshot_download", record_request)
    import_lerobot("me/sample", "--image_key", FRONT_KEY, "--episodes=2")
    import_lerobot("me/sample", "--image_key", FRONT_KEY)
    assert requests[0] == (None, ["meta/*"])
    assert requests[1::2] == [
        (COMMIT, ["data/chunk-000/file-001.parquet", f"videos/{FRONT_KEY}/chunk-000/file-001.mp4"]),
        (COMMIT, ["data/chunk-*/file-*.parquet", f"videos/{FRONT_KEY}/chunk-*/file-*.mp4"]),
    ]


def test_name_of_a_local_recording_is_found(import_lerobot):
    write_lerobot_v2("lerobot/me/recording", lengths=[2])
    assert len(import_lerobot("me/recording")) == 1
    with pytest.raises(InputError, match=r"there is no directory ./missing"):
        import_lerobot("./missing")


@pytest.mark.parametrize("row_group_size", [70, 10_000])
def test_episode_table_reads_episodes_in_any_order(row_group_size):
    episode_indices = np.repeat([0, 1, 2, 3, 4], [300, 1, 211, 600, 5])
    table = pa.table({"episode_index": episode_indices, "index": np.arange(len(episode_indices))})
    parquet.write_table(table, "data.parquet", row_group_size=row_group_size)
    episode_table = EpisodeTable(Path("data.parquet"))
    for episode_index in (0, 1, 2, 4, 3, 3, 0, 3):
        values = episode_table.read_rows(episode_table.find_rows(episode_index), ["index"])
        assert values["index"] == np.flatnonzero(episode_indices == episode_index).tolist()


def test_real_data_set_is_imported_and_cloned(import_lerobot, public_data, caplog):
    root = public_data("lerobot/robot_sim.PickNPlace")
    store = import_lerobot(root)
    assert [entry["steps"] for entry in store.entries] == [416, 470, 470, 412, 328]
    assert "observation.images.egoview: there are no video files" in caplog.text
    assert "rows and frames are paired in order" in caplog.text
    trajectory = store[4]
    assert trajectory.fields[0]["task"] == "pick the spray from the counter and place it in the plate"
    actions = parquet.read_table(root / "data/chunk-000/episode_000004.parquet")["action"].to_pylist()
    np.testing.assert_array_equal(trajectory.actions, np.float32(actions))
    frames = decode_video(root / "videos/chunk-000/observation.images.ego_view/episode_000004.mp4")
    for step in (0, 1, 300, 327, 100):
        np.testing.assert_array_equal(trajectory.decode_frame(step), frames[step])
    source_bytes = sum(path.stat().st_size for path in root.rglob("*.*"))
    assert sum(entry["bytes"] for entry in store.entries) < 1.2 * source_bytes

    write_cloning_config({"trajectories": "imported"}, action_chunk_size=16, epochs=20, learning_rate=0.01)
    cli.run(build_fit_arguments())
    measures = run_evaluation()["measures"]
    assert measures["action_error"] < 0.75 * measures["baseline_action_error"]
