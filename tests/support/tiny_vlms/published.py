"""The published settings of each architecture, except its sizes, which the tiny models use.

Token ids refer to the tests' small vocabulary. `<s>` and `</s>` replace each model's turn markers.
Entries that equal the defaults of transformers' config class are left out.
"""

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<video>", "<open>", "<close>", "<global-img>"]
PAD, BOS, EOS, UNK, IMAGE, VIDEO, OPEN, CLOSE, _ = range(len(SPECIAL_TOKENS))

# HuggingFaceTB/SmolVLM-256M-Instruct. Only the generation config has the EOS that ends an answer.
SMOLVLM = {
    "image_token_id": IMAGE,
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "llama",
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000,
        "max_position_embeddings": 8192,
        "bos_token_id": BOS,
        "eos_token_id": PAD,
        "pad_token_id": PAD,
        # transformers' Llama reads none of these.
        "is_llama_config": True,
        "qk_layer_norms": False,
        "rope_interleaved": False,
        "use_resampler": False,
    },
    "vision_config": {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "use_base_siglip": True},
}

# llava-hf/llava-1.5-7b-hf
LLAVA = {
    "image_token_index": IMAGE,
    "pad_token_id": PAD,
    "projector_hidden_act": "gelu",
    "tie_word_embeddings": False,
    "vision_feature_layer": -2,
    "vision_feature_select_strategy": "default",
    "text_config": {"model_type": "llama", "rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    "vision_config": {"model_type": "clip_vision_model"},
}

# Salesforce/instructblip-vicuna-7b has the ids of Vicuna 1.1: its EOS is the tokenizer's BOS, and no token
# has its pad id.
INSTRUCTBLIP_VICUNA = {
    "image_token_index": IMAGE,
    "text_config": {"model_type": "llama", "bos_token_id": 0, "eos_token_id": BOS, "pad_token_id": -1},
}

# Salesforce/instructblip-flan-t5-xl
INSTRUCTBLIP_T5 = {
    "image_token_index": IMAGE,
    "text_config": {
        "model_type": "t5",
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "decoder_start_token_id": PAD,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
    },
}

_QWEN_TOKEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": OPEN,
    "vision_end_token_id": CLOSE,
}

# Qwen/Qwen2-VL-2B-Instruct and Qwen/Qwen2.5-VL-3B-Instruct have their text settings at the top level.
QWEN2_VL = _QWEN_TOKEN_IDS | {
    "bos_token_id": PAD,
    "eos_token_id": EOS,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope"},
    "sliding_window": 32768,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
    "vision_config": {"in_chans": 3, "spatial_merge_size": 2, "temporal_patch_size": 2},
}

# Qwen/Qwen3-VL-2B-Instruct
QWEN3_VL = _QWEN_TOKEN_IDS | {
    "tie_word_embeddings": True,
    "text_config": {
        "bos_token_id": PAD,
        "eos_token_id": EOS,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True},
        "tie_word_embeddings": True,
    },
}

# Qwen/Qwen3.5-27B. Its EOS is the pad token, not the token that ends a turn.
QWEN3_5 = _QWEN_TOKEN_IDS | {
    "tie_word_embeddings": False,
    "text_config": {
        "attn_output_gate": True,
        "eos_token_id": PAD,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "mrope_interleaved": True,
            "partial_rotary_factor": 0.25,
        },
    },
    "vision_config": {"deepstack_visual_indexes": []},
}

# google/gemma-3-4b-it
GEMMA3 = {
    "image_token_index": IMAGE,
    "boi_token_index": OPEN,
    "eoi_token_index": CLOSE,
    "eos_token_id": [UNK, EOS],
    "text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "vision_config": {"vision_use_head": False},
}

_GEMMA4 = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "boi_token_id": OPEN,
    "eoi_token_id": CLOSE,
    "eos_token_id": [UNK, EOS],
    "tie_word_embeddings": True,
}
_GEMMA4_TEXT = {
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "tie_word_embeddings": True,
}

# google/gemma-4-E2B-it. Its last 20 of 35 layers reuse the keys and values of earlier ones.
GEMMA4_E2B = _GEMMA4 | {
    "text_config": _GEMMA4_TEXT | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "vision_config": {"use_clipped_linears": True, "standardize": False},
    "audio_config": {"use_clipped_linears": True},
}

# google/gemma-4-31B-it
GEMMA4_31B = _GEMMA4 | {
    "text_config": _GEMMA4_TEXT
    | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    "vision_config": {"use_clipped_linears": False, "standardize": True},
}

_QWEN_GENERATION = {"do_sample": True, "bos_token_id": PAD, "pad_token_id": PAD, "eos_token_id": [EOS, PAD]}
_GEMMA_GENERATION = {
    "do_sample": True,
    "top_k": 64,
    "top_p": 0.95,
    "pad_token_id": PAD,
    "eos_token_id": [UNK, EOS],
}
_SMOLVLM_GENERATION = {"bos_token_id": UNK, "eos_token_id": EOS, "pad_token_id": PAD}

# The content of generation_config.json by model type. None means that the repository has no such file.
GENERATION_CONFIGS = {
    "idefics3": _SMOLVLM_GENERATION,
    "smolvlm": _SMOLVLM_GENERATION,
    "qwen2_vl": _QWEN_GENERATION | {"temperature": 0.01, "top_k": 1, "top_p": 0.001},
    "qwen2_5_vl": _QWEN_GENERATION | {"temperature": 1e-6, "repetition_penalty": 1.05},
    "qwen3_vl": _QWEN_GENERATION | {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "qwen3_5": None,
    "gemma3": _GEMMA_GENERATION | {"cache_implementation": "hybrid"},
    "gemma4": _GEMMA_GENERATION,
}


def build_chat_template(prefix, image, suffix, generation_prompt, text="part.text"):
    """Return a template for one user turn. Jinja would strip a newline after a tag, so all text is quoted."""
    return (
        f"{{{{ {prefix!r} }}}}{{% for part in messages[0].content %}}"
        f"{{{{ {image!r} if part.type == 'image' else {text} }}}}{{% endfor %}}"
        f"{{{{ {suffix!r} }}}}{{% if add_generation_prompt %}}{{{{ {generation_prompt} }}}}{{% endif %}}"
    )


def _build_qwen_template(system="", after_role="''", text="part.text"):
    return build_chat_template(
        f"{system}<s>user\n", "<open><image><close>", "</s>\n", rf"'<s>assistant\n' ~ ({after_role})", text
    )


_TRIMMED_END = "part.text.rstrip()"
_GEMMA4_START = r"{{ '<s><s>system\n<think>\n</s>\n' if enable_thinking else '<s>' }}"
_THINKING_OFF = repr("<think>\n\n</think>\n\n")
_THINKING_ON = repr("<think>\n")

# Each gives the text that the published template gives for one frame and one prompt.
CHAT_TEMPLATES = {
    "smolvlm": build_chat_template("<s>User:", "<image>", "</s>\n", "'Assistant:'"),
    "llava": build_chat_template("USER: ", "<image>\n", " ", "'ASSISTANT:'"),
    "qwen2_vl": _build_qwen_template(system="<s>system\nYou are a helpful assistant.</s>\n"),
    "qwen3_vl": _build_qwen_template(),
    "qwen3_vl_thinking": _build_qwen_template(after_role=_THINKING_ON),
    "qwen3_5_small": _build_qwen_template(
        after_role=f"{_THINKING_ON} if enable_thinking else {_THINKING_OFF}", text=_TRIMMED_END
    ),
    "qwen3_5": _build_qwen_template(
        after_role=f"{_THINKING_OFF} if enable_thinking is false else {_THINKING_ON}", text=_TRIMMED_END
    ),
    "gemma3": build_chat_template("<s><s>user\n", "<open>", "</s>\n", r"'<s>model\n'", "part.text | trim"),
    "gemma4": _GEMMA4_START
    + build_chat_template("<s>user\n", "<image>", "</s>\n", r"'<s>model\n'", "part.text | trim"),
}
