"""Creates what the examples expect the reader to have: pretrained models, an environment and data.

A model name that is also a local directory is loaded from that directory, so the tiny models need no patches.
"""

import shutil
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import timm
import transformers

from tests.support import labeled_frames, robot_datasets, tiny_vlms
from tests.support.lebp_runs import write_language_inputs

_VLM_NAMES = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct")


def _link_directory(name, target):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(Path(target).absolute())


def _link_baseline_weights(request):
    directory = request.getfixturevalue("baselines")
    _link_directory("weights", directory)
    _link_directory("facebook/dinov2-small", directory / "dinov2")
    _link_directory("openai/clip-vit-base-patch16", directory / "tokenizer")


def _write_siglip(request):
    vision_config = tiny_vlms.build_tower_config(patch_size=8)
    text_config = tiny_vlms.build_text_config(hidden_size=vision_config["hidden_size"])
    config = transformers.SiglipConfig(text_config=text_config, vision_config=vision_config)
    image_processor = transformers.SiglipImageProcessor(size=tiny_vlms.IMAGE_SIZE)
    processor = transformers.SiglipProcessor(image_processor, tiny_vlms.build_tokenizer("$A </s>"))
    for part in (transformers.SiglipModel(config), processor):
        part.save_pretrained("google/siglip-base-patch16-224")


def _write_adapter(request):
    import peft

    model = transformers.AutoModelForImageTextToText.from_pretrained(_VLM_NAMES[0])
    adapted_model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted_model.save_pretrained("my-lora", save_embedding_layers=False)


def _write_lebp_inputs(request):
    write_language_inputs(Path("lebp-inputs"))
    _link_directory("data/alfred", "lebp-inputs/alfred")
    _link_directory("facebook/bart-base", "lebp-inputs/bart")
    create_model = timm.create_model
    request.getfixturevalue("monkeypatch").setattr(
        timm, "create_model", lambda name, pretrained, **kwargs: create_model(name, **kwargs)
    )


def _write_labeled_frames(request):
    labeled_frames.write_labeled_frames(count_per_label=12)


def _write_recordings(request):
    for name in ("monday", "tuesday"):
        np.savez(f"{name}.npz", observations=np.zeros((3, 2), np.float32), actions=[0, 1])
        labeled_frames.write_video(f"{name}.mp4", np.zeros((3, 32, 32, 3), np.uint8))


def _write_minari_dataset(request):
    import minari
    from minari.data_collector import EpisodeBuffer

    request.getfixturevalue("monkeypatch").setenv("MINARI_DATASETS_PATH", str(Path.cwd() / "minari"))
    episode = EpisodeBuffer(
        observations=np.zeros((2, 32, 32, 3), np.uint8),
        actions=[1],
        rewards=[1.0],
        terminations=[True],
        truncations=[False],
    )
    # Minari warns about each optional detail that is missing, such as the author.
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "mine/my-task-v0",
            [episode],
            observation_space=gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8),
            action_space=gymnasium.spaces.Discrete(2),
        )


def _write_robot_inputs(request):
    robot_datasets.copy_lerobot_sample("recordings")
    robot_datasets.write_robomimic("image.hdf5")
    for name in ("take-1", "take-2"):
        np.savez(f"{name}.npz", joints=np.zeros((3, 3)), targets=np.ones((3, 3)))
        labeled_frames.write_video(f"{name}.mp4", np.zeros((3, 32, 32, 3), np.uint8))
    shutil.copy(Path(__file__).with_name("my_robot.py"), ".")


# Each of these inputs is created only for a page whose examples contain one of its strings.
_OPTIONAL_INPUTS = {
    ("dinov2", "weights/"): _link_baseline_weights,
    ("configs/steve1/",): _write_siglip,
    ("my-lora",): _write_adapter,
    ("configs/lebp/",): _write_lebp_inputs,
    ("prompts frames",): _write_labeled_frames,
    ("monday",): _write_recordings,
    ("import minari",): _write_minari_dataset,
    ("my_robot",): _write_robot_inputs,
}


def create_inputs(examples, request):
    """Create the inputs of `examples` in the working directory. `request` provides pytest's fixtures."""
    for name in _VLM_NAMES:
        _link_directory(name, request.getfixturevalue("tiny_vlm")())
    shutil.copy(Path(__file__).with_name("my_package.py"), ".")
    request.addfinalizer(lambda: gymnasium.registry.pop("MyTask-v0", None))
    text = "".join(example.text for example in examples)
    for strings, create_input in _OPTIONAL_INPUTS.items():
        if any(string in text for string in strings):
            create_input(request)
