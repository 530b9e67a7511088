"""Tests of `pr2l prompts`, `pr2l pictures` and `pr2l fidelity` with a tiny VLM."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from sklearn.metrics import roc_auc_score

from pr2l import cli
from pr2l.encoders import PromptedVLM
from pr2l.encoders.vlm.backends.smolvlm import SmolVLM
from pr2l.errors import InputError
from pr2l.prompts.held_out import HeldOutScore
from pr2l.runtime.prompt_templates import Prompt
from tests.support import runs
from tests.support.labeled_frames import create_frame, save_image, write_labeled_frames, write_video
from tests.support.pages import MARKUP_TEXT, assert_self_contained_with_text
from tests.support.stores import write_trajectories


@pytest.fixture
def run_command(tiny_vlm):
    """Return a function that runs a command with the tiny VLM as its encoder."""
    return lambda command, *arguments: cli.run([command, "--encoder.model", tiny_vlm(), *arguments])


@pytest.fixture
def encoded_frames(monkeypatch):
    """Return a list that receives every frame that the vision tower encodes."""
    recorded_frames = []
    original_method = SmolVLM.encode_images

    def record_and_encode(backend, frames):
        recorded_frames.extend(frames)
        return original_method(backend, frames)

    monkeypatch.setattr(SmolVLM, "encode_images", record_and_encode)
    return recorded_frames


def read_scores():
    return json.loads(Path("prompts/scores.json").read_text())


def read_frames(names, directory="."):
    return [np.asarray(Image.open(Path(directory, name))) for name in names]


def write_frames_with_boxes(goals, box="0 0 0.5 1"):
    """Write `frames.csv` with 36 frames, of which the red ones have the target in `box`."""
    lines = ["path,label,target,target_box"]
    for index in range(36):
        is_red = index % 2
        save_image(f"{index}.png", create_frame(is_red, index))
        lines.append(f"{index}.png,{is_red},{goals[index // 2 % len(goals)]},{box if is_red else ''}")
    Path("frames.csv").write_text("\n".join(lines))
    return "frames.csv"


def parse_printed_table(capsys):
    """Return the other non-empty cells of each printed row, by its first cell."""
    table = {}
    for line in capsys.readouterr().out.splitlines():
        cells = [cell.strip() for cell in line.split("  ") if cell]
        if cells:
            table[cells[0]] = cells[1:]
    return table


def test_prompts_are_ranked_with_baselines_and_overlay_trains(run_command, tiny_vlm, encoded_frames, capsys):
    prompt_options = ["--prompt", "Is a {target} here?", "--prompt", MARKUP_TEXT]
    run_command("prompts", write_labeled_frames(), *prompt_options, "--target", "cow")
    content = read_scores()
    output = capsys.readouterr().out
    assert len(encoded_frames) == len(content["frames"]) == 20
    assert [score["prompt"] for score in content["scores"]][2:] == [None, ""]
    assert content["scores"][0]["score"] >= content["scores"][1]["score"]
    assert content["scores"][2]["probe_accuracy"]["value"] == 1
    assert all(name in output for name in ("(image encoder)", "(empty prompt)", "(chance)"))
    assert_self_contained_with_text("prompts/prompts.html", MARKUP_TEXT)

    score = next(score for score in content["scores"] if score["prompt"] == "Is a {target} here?")
    frames = read_frames([frame["name"] for frame in content["frames"]], "frames")
    is_yes = [frame["label"] == "yes" for frame in content["frames"]]
    expected = PromptedVLM(tiny_vlm()).score_answers(frames, "Is a cow here?", content["yes_no_answers"])
    assert score["yes_probabilities"] == pytest.approx(expected[:, 0].tolist(), abs=1e-5)
    assert score["score"] == score["auroc"]["value"] == pytest.approx(roc_auc_score(is_yes, expected[:, 0]))

    runs.write_config(**runs.build_vlm_settings(tiny_vlm()), total_steps=64)
    model = runs.run_fit("--config=prompts/prompt.yaml")
    assert model.feature_extractor.format_prompt({}) == content["winner"].replace("{target}", "cow")


def test_search_drops_prompts_and_scores_winner_on_held_out_frames(run_command, encoded_frames):
    run_command("prompts", write_labeled_frames(24), "--search", "--target=owl", "--fact", "Owls are {red}")
    content = read_scores()
    assert len(encoded_frames) == 48
    first_round, last_round = content["rounds"]
    assert (first_round["frames"], last_round["frames"], len(content["frames"])) == (24, 32, 16)
    assert len(last_round["scores"]) <= len(first_round["scores"]) / 2
    assert "Owls are {{red}}. Is there an {target} in this image? Why or why not?" in first_round["scores"]
    assert content["winner"] == max(last_round["scores"], key=last_round["scores"].get)
    assert all(len(score["answers"]) == 16 for score in content["scores"])


def test_search_selects_heads_by_boxes_in_one_pass_and_holds_out_goals(run_command, tiny_vlm, monkeypatch):
    grounded_prompts = []
    original_forward = PromptedVLM.forward

    def record_and_forward(encoder, frames, prompts):
        if encoder.grounding_field:
            grounded_prompts.extend(prompts)
        return original_forward(encoder, frames, prompts)

    monkeypatch.setattr(PromptedVLM, "forward", record_and_forward)
    goals = ["cat", "cow", "owl"]
    run_command("prompts", write_frames_with_boxes(goals), "--search", "--encoder.max_new_tokens=0")
    content = read_scores()
    readout = content["readout"]
    assert len(grounded_prompts) == 36
    assert readout["held_out_goals"] == [[goal] for goal in goals]
    assert readout["grounding"]["selected_by"] == "target_box"

    held_out_names = {frame["name"] for frame in content["frames"]}
    indices = [index for index in range(1, 36, 2) if f"{index}.png" not in held_out_names]
    prompts = [
        Prompt.from_template(content["winner"], {"target": goals[index // 2 % 3]}) for index in indices
    ]
    encoder = PromptedVLM(tiny_vlm(), grounding_field="target")
    maps = encoder.compute_grounding_maps(read_frames([f"{index}.png" for index in indices]), prompts)
    left_peaks, right_peaks = (half.amax(dim=(2, 3)) for half in maps.chunk(2, dim=3))
    best_indices = (left_peaks / (left_peaks + right_peaks)).mean(dim=0).topk(4).indices
    assert readout["grounding"]["heads"] == sorted(
        list(encoder.grounding_heads[index]) for index in best_indices
    )
    # Every box is the same, so no map can do better than the shuffled maps.
    overlay = yaml.safe_load(Path("prompts/prompt.yaml").read_text())["model"]["init_args"]
    assert not readout["grounding"]["score"]["above_chance"]
    assert overlay["encoder"]["init_args"].get("grounding_field") is None


def test_search_overlay_with_every_part_trains(tiny_vlm, monkeypatch, capsys):
    # The heads and answers of a random model do not beat chance.
    monkeypatch.setattr(HeldOutScore, "is_above_chance", True)
    settings = runs.build_vlm_settings(tiny_vlm(), max_new_tokens=0, grounding_field="question")
    runs.write_config(
        **settings | {"prompt": ["{question}", "Is {question}"]}, phrases={"question": "a {target} here?"}
    )
    cli.run(["prompts", write_labeled_frames(12), "--config=run.yaml", "--search", "--target=<script>"])
    assert {"a {target} here?", "Is a {target} here?"} < read_scores()["rounds"][0]["scores"].keys()
    assert "<script>" not in Path("prompts/prompts.html").read_text()
    assert "The heads were selected by the labels" in capsys.readouterr().out
    readout = read_scores()["readout"]
    runs.write_config(**settings, readout={"pca_width": 4, "image_grid": [1, 1]}, total_steps=64)
    feature_extractor = runs.run_fit("--config=prompts/prompt.yaml").feature_extractor
    encoder = feature_extractor.encoder
    assert encoder.layer_indices == readout["states"]["layers"]
    assert encoder.answers == readout["answers"]["answers"]
    assert [list(head) for head in encoder.grounding_heads] == readout["grounding"]["heads"]
    assert feature_extractor.readout.keep == [*readout["states"]["keep"], "answers", "grounding"]
    prompt = feature_extractor.format_prompt({})
    assert prompt[slice(*prompt.field_spans[encoder.grounding_field])] == "<script>"


@pytest.mark.slow
def test_search_without_image_grid_selects_no_heads(tiny_vlm, capsys):
    options = [f"--encoder.model={tiny_vlm('instructblip_t5')}", "--encoder.max_new_tokens=0"]
    cli.run(["prompts", write_labeled_frames(12), "--search", "--target=owl", *options])
    assert "do not form one grid" in capsys.readouterr().out
    assert read_scores()["readout"]["grounding"] is None


def test_search_rejects_malformed_box_before_model_loads(run_command, monkeypatch):
    monkeypatch.setattr(PromptedVLM, "load", lambda _: pytest.fail("the model was loaded"))
    with pytest.raises(InputError, match="target_box '4 8 20 30'"):
        run_command("prompts", write_frames_with_boxes(["cow"], box="4 8 20 30"), "--search")


def test_one_clip_per_label_scores_answers_without_probe(run_command):
    for label, is_red in (("yes", 1), ("no", 0)):
        write_video(f"frames/{label}/{label}.mp4", [create_frame(is_red, step) for step in range(6)])
    run_command("prompts", "frames", "--prompt=Is it?")
    score = read_scores()["scores"][0]
    assert score["probe_accuracy"] is None
    assert score["true_positive_rate"] is not None


def test_config_provides_environment_encoder_and_prompt(tiny_vlm):
    runs.write_config(
        **runs.build_vlm_settings(tiny_vlm(), cache_dir="feature-cache"),
        env=runs.build_env_config("ColorEnv", {"shades": 99}),
    )
    cli.run(["prompts", "run.yaml", "--label=action", "--frames=24"])
    content = read_scores()
    assert content["winner"] == "Which {target} is it?"
    assert content["chance"] == 1 / 3
    assert content["scores"][0]["probe_accuracy"]["value"] > 0.9
    assert not Path("feature-cache").exists()


def test_config_without_vlm_provides_environment(run_command):
    runs.write_config(env=runs.build_env_config("ColorEnv", {"shades": 99}))
    run_command("prompts", "run.yaml", "--label=action", "--frames=12", "--prompt=Which?")
    assert read_scores()["encoder"]["encoder"] == "PromptedVLM"


def test_pictures_has_one_file_per_color_field_and_one_row_per_candidate(run_command):
    write_trajectories()
    run_command("pictures", "demos", "--prompt", MARKUP_TEXT, "--boxes=action")
    assert {path.stem for path in Path("pictures").iterdir()} == {"action", "reward", "value", "answer"}
    options = ["--colour=value", "--by=target", "--tokens=generated", "--out=faceted"]
    run_command("pictures", "demos", "--prompt=a", "--prompt=b", *options)
    with Image.open("pictures/value.png") as single_row, Image.open("faceted/value.png") as three_rows:
        assert three_rows.height > 2.5 * single_row.height


def test_fidelity_distinguishes_approximate_from_exact_settings(run_command, capsys):
    settings = ["--setting", "vision_tokens: 64", "--setting", "vision_tokens=16"]
    run_command("fidelity", write_labeled_frames(4), "--prompt=Is it?", "--encoder.dtype=float32", *settings)
    table = parse_printed_table(capsys)
    # These cells are the text agreement, and the median and first percentile of the cosine.
    assert table["vision_tokens: 64"][2:4] == ["1.00", "1.0000, 1.0000"]
    _, first_percentile_cosine = table["vision_tokens=16"][3].split(", ")
    assert float(first_percentile_cosine) < 0.999
    run_command(
        "fidelity", "frames", "--prompt=Is it?", "--encoder.dtype=float32", "--batch_sizes", "1", "128"
    )
    assert parse_printed_table(capsys)["batches of 128"][2:4] == ["1.00", "1.0000, 1.0000"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prompts", "nowhere", "--prompt=a"], "no file or directory nowhere"),
        (["prompts", "frames"], "give a --prompt"),
        (["prompts", "frames/yes", "--prompt=a"], "needs one subdirectory for each label"),
        (["prompts", "frames", "--prompt=Is {it} here?"], "the prompt needs {it}"),
        (["prompts", "frames", "--prompt=Is {it} here?", "--search", "--target=a"], "the prompt needs {it}"),
        (["prompts", "frames", "--search"], "needs a --target"),
        (["prompts", "frames", "--prompt=a", "--frames=99999"], "frames must be between"),
        (["prompts", "frames", "--prompt=a", "--out=frames/yes/0.png/out"], "is a file"),
        (["prompts", "frames", "--prompt=a", "--encoder.layer=1"], "layer"),
        (["pictures", "frames", "--prompt=a", "--colour=reward"], "have no 'reward'"),
        (["fidelity", "frames", "--prompt=a"], "this encoder is exact"),
        (["fidelity", "frames", "--prompt=a", "--setting=vision_token: 9"], "vision_token"),
    ],
)
def test_invalid_input_is_rejected_before_model_loads(arguments, message, run_command, monkeypatch):
    monkeypatch.setattr(PromptedVLM, "load", lambda _: pytest.fail("the model was loaded"))
    write_labeled_frames(3)
    with pytest.raises(InputError, match=message):
        run_command(*arguments)
    assert [path.name for path in Path().iterdir()] == ["frames"]


def test_prompt_at_chance_level_is_not_recommended(run_command, capsys):
    run_command("prompts", write_labeled_frames(), "--prompt=Is it?")
    assert read_scores()["winner"] == "Is it?"
    # Each label gets five red and five other images.
    for index in range(5):
        yes_path = Path(f"frames/yes/{index}.png")
        no_path = Path(f"frames/no/{index}.png")
        yes_content = yes_path.read_bytes()
        yes_path.write_bytes(no_path.read_bytes())
        no_path.write_bytes(yes_content)
    capsys.readouterr()
    run_command("prompts", "frames", "--prompt=Is it?")
    output = capsys.readouterr().out
    assert "No prompt is recommended" in output
    assert "prompt.yaml" not in output
    assert read_scores()["winner"] is None
    assert not Path("prompts/prompt.yaml").exists()
