"""The tokenizer and the config sizes that the tiny models share."""

import copy
import string

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.tiny_vlms.published import BOS, EOS, PAD, SPECIAL_TOKENS

VOCABULARY = [*SPECIAL_TOKENS, *string.ascii_letters, *string.digits, *" \n?.,:"]
# The additional ids are for the tokens that processors add.
VOCABULARY_SIZE = len(VOCABULARY) + 6
IMAGE_SIZE = {"height": 32, "width": 32}


def build_tokenizer(template="<s> $A", byte_level=False, **named_tokens):
    """Return a tokenizer with one token per character, which wraps each text in `template`.

    With `byte_level`, whitespace has the names that a byte-level tokenizer class needs to load it.
    """
    aliases = {" ": "Ġ", "\n": "Ċ"} if byte_level else {}
    token_ids = {aliases.get(token, token): token_id for token_id, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(token_ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=named_tokens,
    )


def build_text_sizes(**changes):
    return {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    } | changes


def build_text_config(**changes):
    return build_text_sizes(pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS) | changes


def merge_settings(settings, **changes):
    """Return a copy of `settings` with `changes` merged in at every level."""
    merged = copy.deepcopy(settings)
    for name, value in changes.items():
        merged[name] = merge_settings(merged.get(name, {}), **value) if isinstance(value, dict) else value
    return merged


def build_tower_config(**changes):
    return {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 4,
    } | changes
