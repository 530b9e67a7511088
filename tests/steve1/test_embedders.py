"""Goal embeddings, against the models that they wrap."""

import torch
import transformers

from pr2l.encoders import EpisodeMemory, MineCLIP
from pr2l.steve1 import ImageTextModel, MineCLIPModel
from tests.support import tiny_vlms


def test_mineclip_goal_equals_encoder_output_after_same_frames(baselines, frames):
    weights = str(baselines / "mineclip_attn.pth")
    features = MineCLIP(weights).encode(frames, memories=[EpisodeMemory()] * len(frames))
    expected = torch.cat([features[1].tokens[0], features[5].tokens[0]])
    actual = MineCLIPModel(weights).embed_clips([list(frames[:2]), list(frames)])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_siglip_goals_equal_transformers_embeddings(frames):
    vision_config = tiny_vlms.build_tower_config(patch_size=8)
    shared_names = ("hidden_size", "intermediate_size", "num_attention_heads")
    text_config = tiny_vlms.build_text_config() | {name: vision_config[name] for name in shared_names}
    config = transformers.SiglipConfig(text_config=text_config, vision_config=vision_config)
    model = transformers.SiglipModel(config).eval()
    image_processor = transformers.SiglipImageProcessor(size=tiny_vlms.IMAGE_SIZE)
    processor = transformers.SiglipProcessor(image_processor, tiny_vlms.build_tokenizer("$A </s>"))
    model.save_pretrained("siglip")
    processor.save_pretrained("siglip")
    max_length = config.text_config.max_position_embeddings
    inputs = processor(
        images=list(frames), text=["a cow"], padding="max_length", max_length=max_length, return_tensors="pt"
    )
    with torch.no_grad():
        output = model(inputs.input_ids, inputs.pixel_values)
    expected = torch.cat([output.image_embeds, output.text_embeds])

    embedder = ImageTextModel("siglip")
    actual = torch.cat(
        [embedder.embed_clips([[frame] for frame in frames]), embedder.embed_sentences(["a cow"])]
    )
    assert actual.shape[1] == embedder.width
    torch.testing.assert_close(torch.nn.functional.normalize(actual), expected)
