"""The overlays in configs/encoders/ that select a baseline."""

import pytest
import yaml

from pr2l import cli
from tests.support.runs import CONFIGS_DIRECTORY


@pytest.mark.parametrize(
    ("overlay", "expected_dtype"),
    [
        ("mineclip", "float32"),
        ("vpt", "float32"),
        ("steve1", "float32"),
        ("r3m", "float32"),
        ("vc1_cls", "float32"),
        ("vc1_patches", "float32"),
        ("dinov2", "auto"),
        ("siglip", "auto"),
    ],
)
def test_overlay_does_not_inherit_float16_from_minedojo_config(overlay, expected_dtype, capsys):
    configs = [
        f"--config={CONFIGS_DIRECTORY / name}.yaml" for name in ("minedojo/milk_cow", f"encoders/{overlay}")
    ]
    with pytest.raises(SystemExit):
        cli.run(["fit", *configs, "--print_config"])
    encoder = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["encoder"]
    assert encoder["init_args"]["dtype"] == expected_dtype
