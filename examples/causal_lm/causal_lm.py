"""Fine-tunes a Hugging Face causal language model on the paragraphs of a text file."""

import math
import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradsum

PADDING = -100  # cross_entropy's ignore_index
Batch = dict[str, torch.Tensor]


class CausalLm(gradsum.Task):
    def __init__(self, pretrained: str, text: str, max_tokens: int = 128) -> None:
        self.pretrained = pretrained
        self.text = text
        self.max_tokens = max_tokens

    def model(self) -> nn.Module:
        model: nn.Module = AutoModelForCausalLM.from_pretrained(self.pretrained, dtype="float32")
        return model

    def dataset(self, split: str) -> list[list[int]]:
        """Every tenth paragraph is held out for evaluation."""
        text = (self.folder / self.text).read_text(encoding="utf-8")
        paragraphs = [" ".join(each.split()) for each in re.split(r"\n\s*\n", text) if each.strip()]
        chosen = [each for i, each in enumerate(paragraphs) if (i % 10 == 9) == (split == "eval")]
        tokenizer = AutoTokenizer.from_pretrained(self.pretrained)
        return [
            [*tokenizer.encode(each), tokenizer.eos_token_id][: self.max_tokens] for each in chosen
        ]

    def collate(self, samples: list[list[int]]) -> Batch:
        """Pads to the longest of these samples, so each device's share has its own length."""
        rows = [torch.tensor(tokens) for tokens in samples]
        tokens = pad_sequence(rows, batch_first=True, padding_value=PADDING)
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        return {"inputs": inputs.clamp(min=0), "mask": inputs != PADDING, "labels": labels}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"next_token": int((batch["labels"] != PADDING).sum())}

    def step(self, model: nn.Module, batch: Batch) -> gradsum.Output:
        # The model's own `loss` would be exact too, but perplexity needs each paragraph's total.
        output = model(input_ids=batch["inputs"], attention_mask=batch["mask"], use_cache=False)
        logits, labels = output.logits.float(), batch["labels"]
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        totals, tokens = losses.view_as(labels).sum(1), (labels != PADDING).sum(1)
        right = logits.argmax(2) == labels
        return gradsum.Output(
            losses={"next_token": gradsum.Mean(totals.sum(), tokens.sum())},
            metrics={"accuracy": gradsum.Mean(right.sum(), tokens.sum())},
            predictions=None if model.training else torch.stack([totals, tokens], 1).tolist(),
        )

    def evaluate(self, predictions: list[list[float]]) -> dict[str, float]:
        total, tokens = map(sum, zip(*predictions, strict=True))
        return {"perplexity": math.exp(total / tokens)}
