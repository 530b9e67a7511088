"""The grounding maps of an agent, and their overlay in videos."""

import av
import numpy as np

from pr2l import Agent
from pr2l.encoders import PromptedVLM
from pr2l.evaluation.video import overlay_grounding_map
from tests.support import runs
from tests.support.fake_envs import render_color_frame


def read_video(path):
    with av.open(path) as container:
        return [frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)]


def test_overlay_tints_the_highest_cell_and_keeps_the_lowest():
    frame = np.full((40, 60, 3), 100, np.uint8)
    image = overlay_grounding_map(frame, np.array([[0.1, 0.1, 0.3], [0.2, 0.1, 0.1]]))
    # 60% and 30% of the way from gray to magenta.
    np.testing.assert_allclose(image[0, -1], [193, 40, 193], atol=1)
    np.testing.assert_allclose(image[-1, 0], [146, 70, 146], atol=1)
    assert image[0, 0].tolist() == image[-1, -1].tolist() == [100, 100, 100]
    assert (overlay_grounding_map(frame, np.ones((2, 3))) == frame).all()


def test_video_shows_the_map_of_each_prompt_unless_it_is_disabled(tiny_vlm):
    settings = runs.build_vlm_settings(tiny_vlm(), max_new_tokens=0, grounding_field="target")
    runs.run_fit(
        **settings | {"prompt": ["A {target}?", "Where is the {target}?"]},
        num_envs=1,
        rollout_steps=4,
        batch_size=4,
        total_steps=4,
        evaluation={"episodes": 1, "validation_episodes": 0, "num_envs": 1, "videos": 1},
    )
    agent = Agent.load("run/last.ckpt")
    frame = render_color_frame(0)
    agent.act(frame, {"target": "square"})
    prompts = agent.feature_extractor.format_prompts({"target": "square"})
    encoder = PromptedVLM(tiny_vlm(), grounding_field="target")
    expected_maps = encoder.compute_grounding_maps([frame, frame], prompts).mean(dim=1)
    np.testing.assert_allclose(agent.grounding_maps, expected_maps.cpu(), atol=1e-4)

    observation = agent.env_spec.convert_observation(frame, {"target": "square", "room": "hall"}, None)
    (actor_output,) = agent.select_actions([observation], [agent.init_state(0)])
    assert actor_output.prompt_values == ["square"]

    def measure_tint(image):
        """Return the most magenta above the caption. No pixel of `ColorEnv` is both red and blue."""
        return image[:-130, :, [0, 2]].min(axis=2).max()

    runs.run_evaluation()
    first_frame, *_, last_frame = read_video("run/videos/episode-0.mp4")
    assert measure_tint(first_frame) > 120 > measure_tint(last_frame)
    runs.run_evaluation("--model.evaluation.overlay_grounding=false")
    plain_frame, *_ = read_video("run/videos/episode-0.mp4")
    assert measure_tint(plain_frame) < 120
    # Two tiles side by side are half as high as one tile of the same width.
    assert len(first_frame) < len(plain_frame)
