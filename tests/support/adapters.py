"""Random LoRA adapters, saved by peft itself."""

from pathlib import Path

import peft
import torch

TARGET_MODULES = ["q_proj", "v_proj", "o_proj", "up_proj", "fc1"]


def save_adapter(model, directory, seed=0, target_modules=TARGET_MODULES, **options):
    """Add a random LoRA adapter to `model` in place, save it, and return its absolute directory."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=target_modules, init_lora_weights=False, **options)
    tuned_model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for name, weight in tuned_model.named_parameters():
            if "modules_to_save" in name or "magnitude" in name:
                weight.mul_(torch.rand_like(weight) + 0.5)
    tuned_model.save_pretrained(directory, save_embedding_layers=False)
    return str(Path(directory).absolute())
