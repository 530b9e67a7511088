"""No command replaces or deletes a file that pr2l did not write."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from pr2l import cli
from pr2l.artifacts.outputs import MANIFEST_NAME, OutputDirectory
from pr2l.errors import InputError
from pr2l.evaluation import video
from pr2l.lebp.evaluation import RecordingPlanner
from pr2l.lebp.language.plan_text import parse_plan
from pr2l.reports.pages import Table
from tests.support import runs
from tests.support.labeled_frames import write_labeled_frames, write_video

V1_GRID = Path(__file__).parents[1] / "formats/v1/grid"
USER_CONTENT = '{"owner": "user"}\n'
FIT_COMMAND = ["fit", "--config=run.yaml", "--trainer.default_root_dir=out"]
TEST_COMMAND = ["test", "--ckpt_path=out/agent.ckpt", "--trust_checkpoint", "--model.evaluation.videos=1"]
FOLLOW_COMMAND = ["follow", "out/agent.ckpt", "--trust_checkpoint", "--out=out", "--evaluation.videos=1"]
REPORT_COMMAND = ["report", str(V1_GRID), "--out=out"]
PROMPTS_COMMAND = ["prompts", "frames", "--prompt=a", "--out=out"]


def write_user_file(name):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_CONTENT)


def read_files():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *(
            (FIT_COMMAND, name)
            for name in (
                "config.yaml",
                "progress.json",
                "episodes.jsonl",
                "last.ckpt",
                "best.ckpt",
                "epoch-3.ckpt",
                "replay/000000000064.safetensors",
            )
        ),
        ([*FIT_COMMAND, "--ckpt_path=out/agent.ckpt"], "episodes.jsonl"),
        (TEST_COMMAND, "results.json"),
        (TEST_COMMAND, "videos/episode-0.mp4"),
        (FOLLOW_COMMAND, "results.json"),
        ([*FOLLOW_COMMAND, "--text=a", "--sweep", "1"], "guidance.md"),
        ([*FOLLOW_COMMAND, "--text=a", "--sweep", "1"], "text-1/videos/episode-0.mp4"),
        *((REPORT_COMMAND, name) for name in ("report.html", "report.md", "report.json", "curves.png")),
        *((PROMPTS_COMMAND, name) for name in ("scores.json", "prompt.yaml", "prompts.html")),
        (["pictures", "frames", "--prompt=a", "--out=out"], "label.png"),
        (["attention", "--ckpt_path=out/agent.ckpt"], "attention.png"),
        (["household", "--out=out"], "results.json"),
        (["plan", "Heat an apple.", "--out=out/plan.txt"], "plan.txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_command_rejects_replacing_a_user_file(arguments, name):
    runs.write_config()
    write_labeled_frames(2)
    write_user_file(f"out/{name}")
    shutil.copy(V1_GRID / "ppo/seed-0/last.ckpt", "out/agent.ckpt")
    before = read_files()
    with pytest.raises(InputError, match=f"pr2l would replace out/{name}, which it did not write"):
        cli.run(arguments)
    assert read_files() == before


def test_stale_videos_are_deleted_and_user_videos_are_kept():
    shutil.copytree(V1_GRID / "ppo/seed-0", "out")
    write_user_file("out/videos/episode-12-human-demo.mp4")
    write_user_file("out/videos/.notes.partial")
    write_video("out/videos/episode-7.mp4", [np.zeros((64, 64, 3), np.uint8)])
    user_videos = set(Path("out/videos").iterdir())
    runs.run_evaluation("--trust_checkpoint", "--model.evaluation.videos=2", run="out")
    runs.run_evaluation("--trust_checkpoint", "--model.evaluation.videos=1", run="out")
    assert set(Path("out/videos").iterdir()) == user_videos | {Path("out/videos/episode-0.mp4")}


def test_report_replaces_its_own_files_until_they_are_edited():
    cli.run(REPORT_COMMAND)
    cli.run(REPORT_COMMAND)
    # The first release wrote no manifest.
    Path("out", MANIFEST_NAME).unlink()
    cli.run(REPORT_COMMAND)
    edited = Path("out/report.md").read_text().replace("ppo", "my PPO")
    Path("out/report.md").write_text(edited)
    with pytest.raises(InputError, match=r"out/report\.md, which it did not write or which you have edited"):
        cli.run(REPORT_COMMAND)
    assert Path("out/report.md").read_text() == edited


def test_outputs_of_the_first_release_are_recognized(monkeypatch):
    monkeypatch.setattr(video, "SOFTWARE_NAME", "")
    writer = video.VideoWriter(Path("episode-0.mp4"))
    writer.add_frame(np.full((36, 48, 3), 200, np.uint8), "episode 0, step 1, action 2", "")
    writer.finish()
    with av.open("episode-0.mp4") as container:
        assert "comment" not in container.metadata
    Figure().savefig("curves.png", dpi=110, metadata={"Software": None})
    Figure((1.3 * 9, 1.55 * 6)).savefig("attention.png")
    Path("plan.txt").write_text("# Heat an apple.\npick up apple\nheat apple\n")
    Path("guidance.md").write_text(
        Table("8 episodes each, with 95% intervals", ["A"], [["1"]]).format_for_markdown()
    )
    outputs = OutputDirectory(Path())
    assert [path.name for path in Path().iterdir() if not outputs.is_generated(path.name)] == []

    Figure().savefig("plot.png")
    Image.new("RGBA", (130, 155)).save("photo.png")
    Path("notes.txt").write_text("# Heat an apple.\nremember to buy apples\n")
    Path("link.txt").symlink_to("missing")
    Path("directory.png").mkdir()
    assert not any(
        map(outputs.is_replaceable, ["plot.png", "photo.png", "notes.txt", "link.txt", "directory.png"])
    )


def test_run_that_was_killed_before_its_first_checkpoint_starts_again():
    runs.run_fit(total_steps=64)
    for name in ("last.ckpt", "progress.json"):
        Path("run", name).unlink()
    assert runs.run_fit("--model.learning_rate=0.01").steps == 64
    assert "learning_rate: 0.01" in Path("run/config.yaml").read_text()


def test_household_keeps_an_edited_plan_and_writes_the_new_one_beside_it():
    plan = parse_plan("pick up apple", "")
    planner = RecordingPlanner(lambda *_: plan, Path("out"), wait_for_review=False)
    fields = {"scene": "kitchen", "instructions": "Take the apple."}
    planner(fields, frozenset())
    generated = Path("out/plans/kitchen.txt").read_text()
    edited = generated.replace("pick up apple", "pick up mug")
    Path("out/plans/kitchen.txt").write_text(edited)
    for _ in range(2):
        planner(fields, frozenset())
    plans = {path.name: path.read_text() for path in Path("out/plans").iterdir()}
    assert plans == {"kitchen.txt": edited, "kitchen.2.txt": generated}
