"""A task for a Transformers or PEFT model, which computes its own loss."""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import gradsum
from gradsum._class_digest import names_in

__all__ = ["Task"]

_IGNORED_LABEL = -100
# The default collators turn these into `labels`.
_OTHER_NAMES_OF_LABELS = ("label", "label_ids")
_PROCESSOR_FILES = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json")


class Task(gradsum.Task):
    """Define `model` and `dataset`. A sample is a dict of the model's inputs, with its labels.

    Set `self.collator` to use one of Transformers' data collators. `save` also writes the tokenizer
    or processor that the task holds.
    """

    collator: Callable[[list[Any]], Any] | None = None

    def after_model(self, model: Any) -> None:
        if not hasattr(model, "save_pretrained"):
            raise gradsum.InputError(
                f"the task's model() returned a {type(model).__name__}, which is not a "
                "Transformers or PEFT model; derive the task from gradsum.Task, and define step"
            )
        model = getattr(model, "_orig_mod", model)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._input_names = frozenset(inspect.signature(inner.forward).parameters)
        self._pad_token = getattr(inner.config, "pad_token_id", None) or 0

    def collate(self, samples: list[Any]) -> Any:
        """Use the collator, or else pad on the right and add an attention mask."""
        samples = [sample for sample in samples if sample is not None]
        collator = self._collator()
        # A collator of the user's own may make the inputs from any field.
        if collator is None or getattr(collator, "__module__", "").startswith("transformers."):
            samples = [self._only_inputs(sample) for sample in samples]
        return (collator or self._pad)(samples)

    def step(self, model: Any, batch: Mapping[str, Any]) -> gradsum.Output:
        without_cache = {"use_cache": False} if "use_cache" in self._input_names else {}
        output = model(**{**without_cache, **batch})
        loss = output.get("loss") if isinstance(output, Mapping) else output[0]
        if loss is None or loss.dim() > 0:
            raise gradsum.InputError(
                f"the model returned no loss for a batch with {', '.join(batch)}.\nFix: give each "
                'sample "labels". For a causal language model, they are a copy of its "input_ids"'
            )
        evaluates = not model.training and type(self).evaluate is not gradsum.Task.evaluate
        return gradsum.Output(
            losses={"loss": loss},
            predictions=self.predictions(output, batch) if evaluates else None,
        )

    def predictions(self, output: Any, batch: Mapping[str, Any]) -> Any:
        """What `evaluate` gets for each sample. Override this to keep less than the logits."""
        if "logits" not in output or "labels" not in batch:
            raise gradsum.InputError(
                "the model has no logits and labels to give to evaluate.\nFix: define "
                "predictions(output, batch), which returns what evaluate needs of each sample"
            )
        return list(zip(output["logits"], batch["labels"], strict=True))

    def save(self, model: Any, folder: Path) -> None:
        """Write the model, or a PEFT model's adapter, and the tokenizer, for from_pretrained."""
        model.save_pretrained(folder)
        for processor in self._processors() or _processors_of(model.config.name_or_path):
            processor.save_pretrained(folder)

    def _collator(self) -> Any:
        # The second is the Trainer's name for it.
        collator = self.collator or getattr(self, "data_collator", None)
        # Python binds a function that the class holds, as if it were a method.
        if inspect.ismethod(collator) and collator.__self__ is self:
            is_method = "self" in inspect.signature(collator.__func__).parameters
            return collator if is_method else collator.__func__
        return collator

    def _processors(self) -> list[Any]:
        kinds = (
            transformers.PreTrainedTokenizerBase,
            transformers.ProcessorMixin,
            transformers.FeatureExtractionMixin,
            transformers.ImageProcessingMixin,
        )
        held = [value for owner in (self, *type(self).__mro__) for value in vars(owner).values()]
        # A collator holds one too, and a notebook may have one as a global variable.
        held += [vars(value).get("tokenizer") for value in held if _is_collator(value)]
        held += [value for method in held for value in _globals_used_by(method)]
        # Where two would write the same files, the first one wins.
        return [value for value in reversed(held) if isinstance(value, kinds)]

    def _only_inputs(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        wanted = self._input_names.union(_OTHER_NAMES_OF_LABELS)
        return {name: value for name, value in sample.items() if name in wanted}

    def _pad(self, samples: list[Any]) -> dict[str, torch.Tensor]:
        if not all(isinstance(sample, Mapping) and sample for sample in samples):
            raise gradsum.InputError(
                "each sample must be a dict of the model's inputs, as a tokenizer gives. Otherwise "
                "set self.collator to a function that makes a batch of them"
            )
        batch = {}
        for name in samples[0]:
            rows = [torch.as_tensor(sample[name]) for sample in samples]
            name = "labels" if name in _OTHER_NAMES_OF_LABELS else name
            if name == "labels" and rows[0].is_floating_point():
                rows = [row.float() for row in rows]
            if rows[0].dim() == 0:
                batch[name] = torch.stack(rows)
                continue
            padding = self._pad_token if name.endswith("input_ids") else 0
            padding = _IGNORED_LABEL if name == "labels" else padding
            batch[name] = pad_sequence(rows, batch_first=True, padding_value=padding)
            if name == "input_ids" and "attention_mask" in self._input_names:
                ones = [torch.ones_like(row) for row in rows]
                batch.setdefault("attention_mask", pad_sequence(ones, batch_first=True))
        return batch


def _is_collator(value: object) -> bool:
    return "Collator" in type(value).__name__ and hasattr(value, "__dict__")


def _globals_used_by(method: object) -> list[Any]:
    if not inspect.isfunction(method):
        return []
    used = names_in(method.__code__) & method.__globals__.keys()
    return [method.__globals__[name] for name in sorted(used)]


def _processors_of(pretrained: str) -> list[Any]:
    """For a task that holds none, the one that came with the pretrained model."""
    if pretrained and any(_has_file(pretrained, name) for name in _PROCESSOR_FILES):
        print(f"the task holds no tokenizer, so it saves that of {pretrained}", file=sys.stderr)
        return [transformers.AutoProcessor.from_pretrained(pretrained)]
    return []


def _has_file(pretrained: str, name: str) -> bool:
    try:
        return transformers.utils.cached_file(pretrained, name) is not None
    except OSError:
        return False
