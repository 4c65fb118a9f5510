from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradsum

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Lora(gradsum.transformers.Task):
    def model(self) -> PeftModel:
        base = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
        return get_peft_model(base, LoraConfig(r=8, task_type="CAUSAL_LM"))

    def dataset(self, split: str) -> list[dict[str, list[int]]]:
        texts = (self.folder / "../../LICENSE").read_text().split("\n\n")
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        rows = self.tokenizer(texts[6:] if split == "train" else texts[:6]).input_ids
        return [{"input_ids": ids[:64], "labels": ids[:64]} for ids in rows]
