"""A small GPT-2 from transformers, on padded sentences."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

import gradsum

IGNORED = -100


class Gpt2(gradsum.Task):
    def model(self):
        sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))

    def dataset(self, split):
        generator = torch.Generator().manual_seed(1)
        sentences = [torch.randint(50, [2 + i * 5 % 13], generator=generator) for i in range(18)]
        return sentences if split == "train" else None

    def collate(self, samples):
        labels = pad_sequence(samples, batch_first=True, padding_value=IGNORED)
        mask = (labels != IGNORED).long()
        return BatchEncoding({"input_ids": labels * mask, "attention_mask": mask, "labels": labels})

    def step(self, model, batch):
        tokens = (batch.labels[:, 1:] != IGNORED).sum()
        return gradsum.Output(losses={"tokens": gradsum.Mean(model(**batch).loss * tokens, tokens)})

    def plain_loss(self, model, samples):
        return model(**self.collate(samples)).loss
