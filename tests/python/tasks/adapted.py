"""A small Llama with a LoRA adapter, and a text classifier, for gradsum.transformers.Task."""

import peft
import tokenizers
import torch
import transformers

import gradsum

WORDS = 50
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def make_tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0"
    )


def sentences(split):
    generator = torch.Generator().manual_seed(len(split))
    lengths = [3 + i * 5 % 11 for i in range(20 if split == "train" else 11)]
    return [torch.randint(2, WORDS, [n], generator=generator).tolist() for n in lengths]


class Lora(gradsum.transformers.Task):
    def __init__(self, base):
        self.base, self.tokenizer = base, make_tokenizer()

    def model(self):
        base = transformers.AutoModelForCausalLM.from_pretrained(self.base)
        torch.manual_seed(5)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    def dataset(self, split):
        return [
            {"input_ids": ids, "labels": [-100, -100, *ids[2:]], "text": "is left out"}
            for ids in sentences(split)
        ]


class Classifier(gradsum.transformers.Task):
    def __init__(self):
        self.collator = transformers.DataCollatorWithPadding(make_tokenizer())

    def model(self):
        torch.manual_seed(5)
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(**SIZES, **no_dropout, intermediate_size=16, num_labels=3)
        return transformers.BertForSequenceClassification(config)

    def dataset(self, split):
        return [{"input_ids": ids, "label": ids[0] % 3, "id": "x"} for ids in sentences(split)]

    def evaluate(self, predictions):
        return {"margin": sum(logits[label] for logits, label in predictions) / len(predictions)}
