"""A GPT-2 language model, so that the benchmarks need no library beyond torch."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    context: int
    vocabulary: int


SHAPES = {
    # 124M parameters. The vocabulary is padded to a multiple of 64, as is usual on GPUs.
    "gpt2": Shape(layers=12, width=768, context=1024, vocabulary=50_304),
    "small-gpt": Shape(layers=4, width=256, context=64, vocabulary=8192),
}
_HEAD_WIDTH = 64


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.queries_keys_values = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        packed = self.queries_keys_values(self.attention_norm(hidden))
        queries, keys, values = packed.unflatten(2, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = hidden + self.mlp(hidden)
        return result


class Gpt(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(shape.context, shape.width))
        self.blocks = nn.Sequential(*(_Block(shape.width) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns a row of logits for each token."""
        hidden = self.norm(self.blocks(self.tokens(tokens) + self.positions))
        return nn.functional.linear(hidden.flatten(0, 1), self.tokens.weight)
