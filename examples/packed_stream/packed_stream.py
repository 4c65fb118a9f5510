"""Pretrains a small language model on the bytes of text files, packed into rows of one length."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset

import gradsum

CONTEXT, WIDTH, END_OF_FILE = 64, 64, b"\0"


class Packed(IterableDataset[torch.Tensor]):
    """A row goes on from one file into the next."""

    def __init__(self, files: list[Path], endless: bool) -> None:
        self.files, self.endless = files, endless
        self.files_done = self.offset = 0

    def shard(self, count: int, index: int) -> "Packed":
        return Packed(self.files[index::count], self.endless)

    def __iter__(self) -> Iterator[torch.Tensor]:
        row = b""
        while self.files and (self.endless or self.files_done < len(self.files)):
            text = self.files[self.files_done % len(self.files)].read_bytes() + END_OF_FILE
            while piece := text[self.offset : self.offset + CONTEXT + 1 - len(row)]:
                row, self.offset = row + piece, self.offset + len(piece)
                if len(row) > CONTEXT:
                    yield torch.tensor(list(row))
                    row = b""
            self.files_done, self.offset = self.files_done + 1, 0

    # With these two, a resumed job or a new worker needn't read what has been used.
    def state_dict(self) -> dict[str, int]:
        return {"files_done": self.files_done, "offset": self.offset}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.files_done, self.offset = state["files_done"], state["offset"]


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        hidden = self.layers(self.tokens(tokens) + self.places.weight, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


class Pretraining(gradsum.Task):
    def __init__(self, train: str, eval: str) -> None:
        self.patterns = {"train": train, "eval": eval}

    def model(self) -> nn.Module:
        return ByteModel()

    def dataset(self, split: str) -> Packed:
        # Sorted, since every worker must have the same order.
        return Packed(sorted(self.folder.glob(self.patterns[split])), endless=split == "train")

    def step(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
