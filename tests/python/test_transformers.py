"""gradsum.transformers.Task against the Transformers Trainer on one device."""

import pytest
import torch
from safetensors.torch import load_file

from forked import Job
from plain_loop import ATOL, RTOL

pytestmark = pytest.mark.long
SETTINGS = {
    "batch_size": 7,
    "epochs": 2,
    "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0, "eps": 1e-6},
    "schedule": "linear",
    "clip_grad_norm": 1.0,
    "evaluation": {"every_steps": 2, "batch_size": 4},
}


def assert_equals_the_trainer(job, task, collator, compute_metrics=None):
    """Returns the Trainer's model."""
    import transformers

    arguments = transformers.TrainingArguments(
        job.folder / "trainer",
        per_device_train_batch_size=7,
        per_device_eval_batch_size=4,
        num_train_epochs=2,
        learning_rate=0.01,
        adam_epsilon=1e-6,
        eval_strategy="steps",
        eval_steps=2,
        logging_steps=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    sets = {f"{split}_dataset": task.dataset(split) for split in ("train", "eval")}
    trainer = transformers.Trainer(
        task.model(), arguments, collator, compute_metrics=compute_metrics, **sets
    )
    trainer.train()

    def of_trainer(key):
        history = trainer.state.log_history
        return pytest.approx([line[key] for line in history if key in line], rel=RTOL, abs=ATOL)

    assert [record["loss"] for record in job.records("train")] == of_trainer("loss")
    assert [record["loss"] for record in job.records("eval")] == of_trainer("eval_loss")
    if compute_metrics:
        assert [r["metric/margin"] for r in job.records("eval")] == of_trainer("eval_margin")
    weights = load_file(job.out / "model.safetensors")
    torch.testing.assert_close(weights, dict(trainer.model.state_dict()), rtol=RTOL, atol=ATOL)
    return trainer.model


def test_lora_equals_the_trainer_and_opens_with_from_pretrained(tmp_path):
    import adapted
    import transformers

    config = transformers.LlamaConfig(**adapted.SIZES, intermediate_size=16)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(base := str(tmp_path / "base"))
    job = Job(tmp_path, "adapted.py:Lora", args={"base": base}, **SETTINGS)
    job.train("--cpus 3")

    def collator(samples):
        masked = [{**sample, "attention_mask": [1] * len(sample["labels"])} for sample in samples]
        return transformers.DataCollatorForSeq2Seq(adapted.make_tokenizer())(masked)

    expected = assert_equals_the_trainer(job, adapted.Lora(base), collator)

    job.gradsum("export", "run", "adapter", "--with-task")
    assert not (tmp_path / "adapter/model.safetensors").exists()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert tokenizer.get_vocab() == adapted.make_tokenizer().get_vocab()
    ids = torch.arange(9)[None]
    torch.testing.assert_close(loaded(ids).logits, expected(ids).logits, rtol=RTOL, atol=ATOL)


def assert_classifier_equals_the_trainer(job):
    from adapted import Classifier

    def compute_metrics(predictions):
        logits, labels = predictions
        return {"margin": logits[range(len(labels)), labels].mean()}

    task = Classifier()
    assert_equals_the_trainer(job, task, task.collator, compute_metrics)


def test_a_classifier_with_a_collator_and_metrics_equals_the_trainer(tmp_path):
    job = Job(tmp_path, "adapted.py:Classifier", **SETTINGS)
    job.train("--cpus 1 --max-samples 3")
    assert_classifier_equals_the_trainer(job)


def test_samples_without_labels_are_named(make_workload):
    from gradsum import InputError
    from small_task import request_for

    prelude = """
from adapted import Classifier
class Unlabelled(Classifier):
    def dataset(self, split): return [{"input_ids": [2, 3]}]
"""
    workload = make_workload(task="case.py:Unlabelled", prelude=prelude)
    with pytest.raises(InputError, match='give each sample "labels"'):
        workload.step(workload.data.take(request_for(0)), False)


@pytest.mark.parametrize(
    "collator",
    ["collator = count", "data_collator = count", "def collator(self, s): return len(s)"],
)
def test_a_collator_may_be_a_function_or_a_method(make_workload, collator):
    from small_task import request_for

    prelude = f"""
from adapted import Classifier
def count(samples): return len(samples)
class Counting(Classifier):
    def __init__(self): pass
    {collator}
"""
    workload = make_workload(task="case.py:Counting", prelude=prelude)
    assert workload.data.take(request_for(0, 1)).collated == 2
