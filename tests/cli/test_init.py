"""`pr2l init`."""

from pathlib import Path

from pr2l import cli
from tests.support.runs import CONFIGS_DIRECTORY


def test_init_keeps_existing_file():
    Path("configs").mkdir()
    Path("configs/smoke.yaml").write_text("edited")
    cli.run(["init"])
    assert Path("configs/smoke.yaml").read_text() == "edited"
    assert (
        Path("configs/trainer/ddp.yaml").read_text() == (CONFIGS_DIRECTORY / "trainer/ddp.yaml").read_text()
    )


def test_tilde_is_expanded_only_for_existing_user(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for directory in ("~/configs", "~nobody by this name"):
        cli.run(["init", directory])
    assert sorted(map(str, Path().glob("**/smoke.yaml"))) == [
        "home/configs/smoke.yaml",
        "~nobody by this name/smoke.yaml",
    ]
