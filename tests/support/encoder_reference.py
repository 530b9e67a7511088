"""Reference outputs for the encoders, which transformers computes for one frame at a time, without pr2l."""

import functools

import torch
import transformers
from PIL import Image


class ReferenceVLM:
    """A VLM in float32, run through transformers' own processor and `generate`."""

    def __init__(self, model, do_image_splitting=False, **model_options):
        self.do_image_splitting = do_image_splitting
        self.processor = transformers.AutoProcessor.from_pretrained(model)
        self.template_options = {}
        if "enable_thinking" in str(self.processor.chat_template):
            self.template_options["enable_thinking"] = False
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32, **model_options
        )
        self.model.eval()

    def prepare_inputs(self, frame, prompt):
        image = Image.fromarray(frame)
        model_type = self.model.config.model_type
        if model_type == "instructblip":
            return self.processor(images=image, text=prompt, return_tensors="pt")
        processor_kwargs = {}
        if model_type in ("idefics3", "smolvlm"):
            processor_kwargs["do_image_splitting"] = self.do_image_splitting
        content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            **self.template_options,
            return_tensors="pt",
            processor_kwargs=processor_kwargs,
        )

    def generate(self, frame, prompt, layers=2, max_new_tokens=6, **options):
        """Return the [tokens, layers, width] hidden states, and the answer's token ids."""
        output = self.model.generate(
            **self.prepare_inputs(frame, prompt),
            **{"do_sample": False} | options,
            max_new_tokens=max_new_tokens,
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        if "decoder_hidden_states" in output:
            steps = [output.encoder_hidden_states, *output.decoder_hidden_states]
            answer_length = len(output.decoder_hidden_states)
        else:
            steps = output.hidden_states
            answer_length = len(output.hidden_states)
        indices = range(-layers, 0) if isinstance(layers, int) else layers
        states = torch.cat([torch.stack([step[index] for index in indices], dim=2)[0] for step in steps])
        return states, output.sequences[0, -answer_length:].tolist()

    def generate_each(self, frames, prompts, seed=0, **options):
        """Return the result of `generate` for each pair of frame and prompt, each sampled from `seed`."""
        outputs = []
        for frame, prompt in zip(frames, prompts, strict=True):
            torch.manual_seed(seed)
            outputs.append(self.generate(frame, prompt, **options))
        return outputs

    def decode_answer(self, token_ids):
        """Return the text before the first EOS token."""
        tokenizer = self.processor.tokenizer
        if tokenizer.eos_token_id in token_ids:
            token_ids = token_ids[: token_ids.index(tokenizer.eos_token_id)]
        return tokenizer.decode(token_ids, skip_special_tokens=True).strip()


def compute_answer_probabilities(model, inputs, answer_ids):
    """Return the normalized probabilities of the sequences `answer_ids`, from `generate`'s raw logits."""
    log_probs = []
    for token_ids in answer_ids:
        remaining_ids = iter(token_ids)
        output = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(token_ids),
            prefix_allowed_tokens_fn=lambda *_, remaining_ids=remaining_ids: [next(remaining_ids)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        step_log_probs = torch.cat(output.logits).log_softmax(dim=1)
        log_probs.append(step_log_probs[range(len(token_ids)), token_ids].sum())
    return torch.stack(log_probs).softmax(dim=0)


@torch.no_grad()
def compute_eager_attention(model, inputs, query_indices, key_indices):
    """Return [attention layers, heads, keys] weights of an eager model, averaged over the queries."""
    attention = torch.cat(model(**inputs, output_attentions=True).attentions)
    return attention[:, :, query_indices][..., key_indices].mean(dim=2)


@functools.cache
def get_shared_reference(model):
    """Return a `ReferenceVLM` that is loaded once per process. The caller must not modify it."""
    return ReferenceVLM(model)


def compute_relative_error(actual, expected):
    """Return the largest relative error of any vector along the last axis."""
    assert actual.shape == expected.shape, f"expected shape {expected.shape}, got {actual.shape}"
    error_norms = (actual.cpu().float() - expected).norm(dim=-1)
    return float((error_norms / expected.norm(dim=-1)).max())
