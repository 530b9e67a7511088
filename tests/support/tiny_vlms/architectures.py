"""One function per VLM architecture, which returns its config at a tiny size, and its processor."""

import transformers

from tests.support.tiny_vlms import published
from tests.support.tiny_vlms.components import (
    IMAGE_SIZE,
    VOCABULARY_SIZE,
    build_text_config,
    build_text_sizes,
    build_tokenizer,
    build_tower_config,
    merge_settings,
)
from tests.support.tiny_vlms.published import CHAT_TEMPLATES, PAD


def _reduce_smolvlm(depth):
    return merge_settings(
        published.SMOLVLM,
        text_config=build_text_sizes(num_hidden_layers=depth),
        vision_config=build_tower_config(),
        pad_token_id=PAD,
        scale_factor=2,
    )


def build_idefics3(depth=3):
    image_processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    config = transformers.Idefics3Config(**_reduce_smolvlm(depth))
    return config, transformers.Idefics3Processor(
        image_processor, build_tokenizer("$A"), image_seq_len=16, chat_template=CHAT_TEMPLATES["smolvlm"]
    )


def build_smolvlm():
    config = transformers.SmolVLMConfig(**_reduce_smolvlm(depth=3))
    return config, transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        build_tokenizer("$A", fake_image_token="<open>"),
        transformers.SmolVLMVideoProcessor(),
        image_seq_len=16,
        chat_template=CHAT_TEMPLATES["smolvlm"],
    )


def _build_llava_processor(processor_class, image_processor):
    return processor_class(
        image_processor,
        build_tokenizer(),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATES["llava"],
    )


def _reduce_llava():
    # Vicuna has no grouped-query attention.
    text = build_text_sizes(num_key_value_heads=2)
    return merge_settings(published.LLAVA, text_config=text, vision_config=build_tower_config())


def build_llava():
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=IMAGE_SIZE)
    return transformers.LlavaConfig(**_reduce_llava()), _build_llava_processor(
        transformers.LlavaProcessor, image_processor
    )


def build_llava_next():
    """Build an architecture without its own backend, which `GenericBackend` can run."""
    grid_pinpoints = [[32, 64], [64, 32]]
    image_processor = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size=IMAGE_SIZE, image_grid_pinpoints=grid_pinpoints
    )
    config = transformers.LlavaNextConfig(**_reduce_llava(), image_grid_pinpoints=grid_pinpoints)
    return config, _build_llava_processor(transformers.LlavaNextProcessor, image_processor)


def build_blip():
    """Build an architecture that `GenericBackend` cannot run."""
    config = transformers.BlipConfig(
        text_config=build_text_config(encoder_hidden_size=16), vision_config=build_tower_config()
    )
    return config, transformers.BlipProcessor(
        transformers.BlipImageProcessor(size=IMAGE_SIZE), build_tokenizer()
    )


def _build_instructblip(settings, language_sizes, tokenizer):
    config = transformers.InstructBlipConfig(
        **merge_settings(
            settings,
            text_config=language_sizes,
            vision_config=build_tower_config(),
            qformer_config=build_text_config(hidden_size=16, num_hidden_layers=2),
            num_query_tokens=5,
        )
    )
    image_processor = transformers.BlipImageProcessor(size=IMAGE_SIZE)
    return config, transformers.InstructBlipProcessor(
        image_processor, tokenizer, build_tokenizer("<s> $A </s>"), num_query_tokens=5
    )


def build_instructblip_vicuna():
    # Its tokenizer starts a text with the EOS token.
    return _build_instructblip(
        published.INSTRUCTBLIP_VICUNA, build_text_sizes(num_key_value_heads=2), build_tokenizer("</s> $A")
    )


def build_instructblip_t5():
    sizes = {
        "vocab_size": VOCABULARY_SIZE,
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 48,
        "num_layers": 3,
        "num_heads": 2,
    }
    return _build_instructblip(published.INSTRUCTBLIP_T5, sizes, build_tokenizer("$A </s>"))


def _build_qwen_processor(processor_class, video_class, template, byte_level=False):
    names = {"image": "<image>", "video": "<video>", "vision_start": "<open>", "vision_end": "<close>"}
    tokenizer = build_tokenizer("$A", byte_level, **{f"{name}_token": token for name, token in names.items()})
    tokenizer.add_tokens(["<think>", "</think>"])
    # Qwen's tokenizers have no BOS token.
    tokenizer.bos_token = None
    return processor_class(
        transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 48 * 64}),
        tokenizer,
        video_class(),
        chat_template=CHAT_TEMPLATES[template],
    )


_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER_WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
_QWEN3_TOWER = _QWEN_TOWER | _QWEN_TOWER_WIDTHS | {"num_position_embeddings": 16}


def _reduce_qwen2(**tower):
    return merge_settings(
        published.QWEN2_VL,
        **build_text_sizes(),
        rope_scaling={"mrope_section": [2, 3, 3]},
        vision_config=_QWEN_TOWER | tower,
    )


def build_qwen2_vl():
    config = transformers.Qwen2VLConfig(**_reduce_qwen2(embed_dim=16, hidden_size=32))
    return config, _build_qwen_processor(
        transformers.Qwen2VLProcessor, transformers.Qwen2VLVideoProcessor, "qwen2_vl"
    )


def build_qwen2_5_vl():
    settings = _reduce_qwen2(**_QWEN_TOWER_WIDTHS, window_size=16, fullatt_block_indexes=[1])
    processor = _build_qwen_processor(
        transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor, "qwen2_vl"
    )
    return transformers.Qwen2_5_VLConfig(**settings), processor


def build_qwen3_vl():
    settings = merge_settings(
        published.QWEN3_VL,
        text_config=build_text_sizes(head_dim=16, rope_parameters={"mrope_section": [4, 2, 2]}),
        vision_config=_QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    )
    processor = _build_qwen_processor(
        transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, "qwen3_vl"
    )
    return transformers.Qwen3VLConfig(**settings), processor


def build_qwen3_5():
    text = build_text_sizes(
        num_hidden_layers=4,
        head_dim=32,
        rope_parameters={"mrope_section": [2, 1, 1]},
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=1,
        linear_num_value_heads=3,
    )
    settings = merge_settings(published.QWEN3_5, text_config=text, vision_config=_QWEN3_TOWER)
    # transformers loads this architecture's tokenizer with its own byte-level class.
    processor = _build_qwen_processor(
        transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, "qwen3_5", byte_level=True
    )
    return transformers.Qwen3_5Config(**settings), processor


_GEMMA_TOKENS = {"image_token": "<image>", "boi_token": "<open>", "eoi_token": "<close>"}
# The window is shorter than any input, so that sliding attention matters.
_GEMMA_TEXT = build_text_sizes(
    head_dim=16, sliding_window=8, layer_types=["sliding_attention", "sliding_attention", "full_attention"]
)


def build_gemma3():
    settings = merge_settings(
        published.GEMMA3,
        text_config=_GEMMA_TEXT | {"query_pre_attn_scalar": 16},
        vision_config=build_tower_config(),
        mm_tokens_per_image=16,
    )
    return transformers.Gemma3Config(**settings), transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=IMAGE_SIZE),
        build_tokenizer(**_GEMMA_TOKENS),
        chat_template=CHAT_TEMPLATES["gemma3"],
        image_seq_length=16,
    )


def _build_gemma4(settings, text, **sizes):
    tower = build_tower_config(
        num_hidden_layers=2, num_key_value_heads=2, head_dim=8, position_embedding_size=64
    )
    text = _GEMMA_TEXT | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY_SIZE} | text
    config = transformers.Gemma4Config(
        **merge_settings(settings, text_config=text, vision_config=tower, **sizes)
    )
    return config, transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        build_tokenizer(**_GEMMA_TOKENS, audio_token="<audio>", boa_token="<boa>", eoa_token="<eoa>"),
        transformers.Gemma4VideoProcessor(),
        chat_template=CHAT_TEMPLATES["gemma4"],
    )


def build_gemma4():
    text = {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
    }
    audio = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "output_proj_dims": 32,
        "subsampling_conv_channels": [8, 4],
    }
    return _build_gemma4(published.GEMMA4_E2B, text, audio_config=audio)


def build_gemma4_31b():
    return _build_gemma4(published.GEMMA4_31B, {"num_key_value_heads": 2, "num_global_key_value_heads": 1})


BUILDERS = {
    "idefics3": build_idefics3,
    "smolvlm": build_smolvlm,
    "llava": build_llava,
    "llava_next": build_llava_next,
    "blip": build_blip,
    "instructblip_vicuna": build_instructblip_vicuna,
    "instructblip_t5": build_instructblip_t5,
    "qwen2_vl": build_qwen2_vl,
    "qwen2_5_vl": build_qwen2_5_vl,
    "qwen3_vl": build_qwen3_vl,
    "qwen3_5": build_qwen3_5,
    "gemma3": build_gemma3,
    "gemma4": build_gemma4,
    "gemma4_31b": build_gemma4_31b,
}
