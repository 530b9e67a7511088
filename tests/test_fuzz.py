"""For any file content, a reader returns a result or raises an `InputError` with a short message."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.artifacts.grid import Grid
from pr2l.config.files import read_config, read_layers
from pr2l.config.yaml_text import load_yaml
from pr2l.data import FeatureStore, TrajectoryStore
from pr2l.errors import InputError
from pr2l.lebp.language.plan_text import format_plan, parse_plan
from pr2l.lebp.perception.frame_store import FrameStore
from pr2l.prompts.files import list_csv_samples
from pr2l.reports.comparison import compare_groups
from pr2l.reports.groups import find_groups
from pr2l.reports.tables import create_tables
from pr2l.steve1 import CaptionedClips
from pr2l.steve1.goal_store import GoalStore
from tests.support.labeled_frames import create_frame, save_image
from tests.support.steve1_recordings import build_line, import_recordings, write_recording
from tests.support.steve1_runs import MeanColor

SAMPLES = Path(__file__).parent / "formats/v1"
RUN = "grid/ppo/seed-0"
fuzz_settings = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def generate_texts(*fragments):
    """Return a strategy for concatenations of `fragments`."""
    return st.lists(st.sampled_from(fragments), max_size=14).map("".join)


def replace_random_value(content, data):
    """Replace one value, at a random depth of the JSON `content`, by an arbitrary value."""
    if not (content and isinstance(content, dict | list)) or data.draw(st.integers(0, 7)) == 7:
        return data.draw(json_values)
    key = data.draw(st.sampled_from([*content] if isinstance(content, dict) else range(len(content))))
    content[key] = replace_random_value(content[key], data)
    return content


def read_trajectories():
    store = TrajectoryStore("trajectories")
    return (
        store.env_spec,
        store.digest,
        [trajectory.decode_observation(0).rgb.tolist() for trajectory in store],
    )


def read_runs():
    return [
        table.format_for_terminal()
        for table in create_tables(compare_groups(find_groups([Path("grid")]), None), None)
    ]


def assert_read_or_rejected(read):
    try:
        assert read() is not None
    except InputError as error:
        assert len(str(error)) < 400


@pytest.fixture
def samples():
    """Copy the version 1 samples to the working directory."""
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("trajectories/plan.json", read_trajectories),
        ("trajectories/index.json", read_trajectories),
        ("grid/grid.json", read_runs),
        (f"{RUN}/progress.json", read_runs),
        (f"{RUN}/results.json", read_runs),
        (f"{RUN}/episodes.jsonl", read_runs),
    ],
)
@settings(fuzz_settings, max_examples=50)
@given(data=st.data())
def test_json_file_with_an_arbitrary_value_is_read_or_rejected(samples, name, read, data):
    text = (SAMPLES / name).read_text()
    content = json.loads(text.splitlines()[0] if name.endswith(".jsonl") else text)
    Path(name).write_text(json.dumps(replace_random_value(content, data)) + "\n")
    assert_read_or_rejected(read)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("trajectories/000/000000.safetensors", read_trajectories),
        ("features/000/000000.safetensors", lambda: FeatureStore("features")[0].tokens.tolist()),
        ("goals/000/000000.safetensors", lambda: GoalStore("goals")[0].embeddings.tolist()),
        ("frames/000/000000.safetensors", lambda: repr(FrameStore("frames").read_frame(0, 1))),
        ("pca/pca.safetensors", lambda: FeatureStore("pca").pca_checksum),
        (f"{RUN}/last.ckpt", lambda: repr(read_checkpoint(Path(RUN, "last.ckpt")))),
    ],
)
@fuzz_settings
@given(data=st.data())
def test_changed_byte_is_rejected_or_has_no_effect(samples, name, read, data):
    content = bytearray((SAMPLES / name).read_bytes())
    Path(name).write_bytes(content)
    expected = read()
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    Path(name).write_bytes(content)
    with suppress(InputError):
        assert read() == expected


@fuzz_settings
@given(
    generate_texts(
        *(
            "arms: ",
            "seeds: ",
            "config: ",
            "starts_from: ",
            "extends: ",
            "a: ",
            "a.yaml",
            "1e1",
            "2",
            "é",
            "~",
            "\ufeff",
        ),
        *("\n", "\r\n", "  ", "- ", "[", "]", "{", "}", ", ", "&x ", "*x", "<<: ", "!!int ", "!!bool ", "'"),
    )
)
def test_arbitrary_config_or_grid_is_read_or_rejected(text):
    Path("grid.yaml").write_text(text, encoding="utf-8")
    with suppress(InputError):
        assert isinstance(read_config(Path("grid.yaml")), dict)
        assert all("extends" not in layer for layer in read_layers(Path("grid.yaml")))
        assert all(job.build_commands() for job in Grid.from_file(Path("grid.yaml"), None).jobs)


@fuzz_settings
@given(st.dictionaries(st.text("ab", min_size=1), st.floats(0, 1e15) | st.text("1e5 é"), min_size=1))
def test_load_yaml_preserves_every_json_value(content):
    assert load_yaml(json.dumps(content)) == content


@fuzz_settings
@given(
    generate_texts(
        "path,label\n", "path;label\r\n", "a.png", "yes", "clip", *',;\t|"\n\r \0\\~é', "\ufeff", "a.png,no\n"
    )
)
def test_arbitrary_frame_csv_is_read_or_rejected(text):
    save_image("a.png", create_frame(1, 0))
    Path("frames.csv").write_text(text, encoding="utf-8", newline="")
    with suppress(InputError):
        assert {
            sample.load_frames([0])[0].shape for sample in list_csv_samples(Path("frames.csv"), "label", 5)
        } == {(40, 48, 3)}


@fuzz_settings
@given(
    generate_texts(
        *(
            "pick up mug\n",
            "put ",
            "put mug on desk\r\n",
            "go to ",
            "heat ",
            "slice ",
            "mug",
            "Knife",
            "the ",
        ),
        *(" in ", " on ", "fridge", "1. ", "- ", "#", ".", "\n", "\t", "é", "\0"),
    )
)
def test_parsed_plan_round_trips_through_format_plan(text):
    try:
        plan = parse_plan(text, "plan.txt")
    except InputError:
        return
    assert parse_plan(format_plan(plan), "plan.txt") == plan


@fuzz_settings
@given(data=st.data())
def test_caption_pair_with_an_arbitrary_value_is_read_or_rejected(data):
    rows = [{"text": "red", "clip": f"{index}.png", "end": 0} for index in range(3)]
    for row in rows:
        save_image(row["clip"], create_frame(1, 0))
    rows[0] = replace_random_value(rows[0], data)
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    clips = CaptionedClips(MeanColor(), "pairs.jsonl")
    assert_read_or_rejected(lambda: [clip.read() for split in clips._clips.values() for clip in split])


@fuzz_settings
@given(data=st.data())
def test_recorded_action_with_an_arbitrary_value_is_read_or_rejected(data):
    shutil.rmtree("data", ignore_errors=True)
    write_recording(
        "a", [build_line(["w"]), replace_random_value(build_line(["e"], 1, True, dx=3.0, buttons=[0]), data)]
    )
    assert_read_or_rejected(lambda: import_recordings()[0].actions)
