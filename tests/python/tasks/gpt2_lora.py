"""A small GPT-2 with a LoRA adapter from PEFT."""

from gpt2 import Gpt2
from peft import LoraConfig, get_peft_model


class Gpt2Lora(Gpt2):
    def model(self):
        config = LoraConfig(
            r=2, target_modules=["c_attn", "wpe"], modules_to_save=["ln_f"], fan_in_fan_out=True
        )
        return get_peft_model(super().model(), config)
