"""Refuses a task's methods that look as if gradsum would call them, though nothing does."""

import difflib
import inspect
import re

from gradsum._task import Task

_DATASET = "gradsum calls dataset(split), and makes the batches itself"
_STEP = "gradsum calls step(model, batch), in training and in evaluation"
_OPTIMIZER = (
    "the optimizer and its schedule are set in the job file, and lr_factor can scale the rate"
)
_HOOK = "gradsum has no hooks between steps. Do that work in step, or in evaluate"
_ORDER = "the order follows from the job's seed; to oversample, repeat indices in the dataset"
_INSTEAD = {
    "collate_fn|collator|data_collator": "gradsum calls collate(samples)",
    "(batch_|train_)?sampler|sample_order": _ORDER,
    "(train|val|eval|test)_data(loader|set)|dataloader|prepare_data|setup": _DATASET,
    "(train|training|validation|val|eval|test)_step|compute_loss|batch_loss": _STEP,
    "compute_metrics": "gradsum calls evaluate(predictions)",
    "configure_optimizers|(create_)?optimizer|(lr_)?scheduler": _OPTIMIZER,
    "on_[a-z_]+_(start|begin|end)|[a-z]+_epoch_end": _HOOK,
    "(before|after)_(update|evaluation|backward)": _HOOK,
}
_OPTIONAL = ("collate", "counts", "evaluate", "lr_factor", "ragged", "reference_loss")


def find_ignored_member(task_class: type[Task]) -> str | None:
    """Describe the first method that looks like one of gradsum's but is never called."""
    classes = [c for c in task_class.__mro__ if c not in Task.__mro__]
    members = {name: value for c in reversed(classes) for name, value in vars(c).items()}
    missing = [name for name in _OPTIONAL if name not in members]
    for name, value in members.items():
        advice = next((text for names, text in _INSTEAD.items() if re.fullmatch(names, name)), None)
        if nearest := difflib.get_close_matches(name, missing, n=1, cutoff=0.88):
            advice = f'did you mean "{nearest[0]}"?'
        if advice and inspect.isfunction(value) and name[0] != "_" and not _is_used(name, classes):
            return (
                f'{task_class.__name__} defines "{name}", which nothing calls; {advice}\n'
                "To keep the method as it is, start its name with an underscore"
            )
    return None


def _is_used(name: str, classes: list[type]) -> bool:
    for each in classes:
        try:
            source = inspect.getsource(inspect.getmodule(each) or each)
        except (OSError, TypeError):
            return True
        if re.search(rf"""[."']{name}\b""", source):
            return True
    return False
