"""Refuses a task's methods that look as if gradsum would call them, though nothing does."""

import difflib
import inspect
import re

from gradsum._class_digest import code_of, names_in
from gradsum._task import Task

_DATASET = "gradsum calls dataset(split), and makes the batches itself"
_STEP = "gradsum calls step(model, batch), in training and in evaluation"
_OPTIMIZER = "gradsum calls configure_optimizers(model), which may also make a scheduler"
_BEFORE = "gradsum calls before_update(model), with the whole batch's gradient"
_AFTER = "gradsum calls after_update(model), where gradsum.progress() tells the step and the epoch"
_EVALUATED = "gradsum calls after_evaluation(model, results)"
_HOOK = "gradsum's hooks are before_update, after_update and after_evaluation"
_ORDER = "gradsum calls sample_order(dataset, epochs_done), which may return a sampler"
_INSTEAD = {
    "collate_fn|collator|data_collator": "gradsum calls collate(samples)",
    "(batch_|train_)?sampler": _ORDER,
    "(train|val|eval|test)_data(loader|set)|dataloader|prepare_data|setup": _DATASET,
    "(train|training|validation|val|eval|test)_step|compute_loss": _STEP,
    "compute_metrics": "gradsum calls evaluate(predictions)",
    "((configure|create)_)?(optimi[sz]er|(lr_)?scheduler)s?": _OPTIMIZER,
    "create_optimizer_and_scheduler": _OPTIMIZER,
    "(on_)?(after_backward|(before|pre)_optimizer_step)|before_step": _BEFORE,
    "configure_gradient_clipping": _BEFORE,
    "on_(train_)?(batch|step|epoch)_end|(train|training)_epoch_end|after_(step|epoch)": _AFTER,
    "(on_|after_)?optimizer_step|lr_scheduler_step|on_before_zero_grad": _AFTER,
    "(on_)?(validation|val|eval|evaluation|test)(_epoch)?_end|on_evaluate": _EVALUATED,
    "after_(eval|evaluate|validation)": _EVALUATED,
    "on_(save|load)_checkpoint": "name the state to keep in checkpointed",
    "on_[a-z_]+_(start|begin|end)|[a-z]+_epoch_end|before_(evaluation|backward)": _HOOK,
}
_OPTIONAL = (
    *("collate", "counts", "evaluate", "lr_factor", "ragged", "reference_loss", "checkpointed"),
    *("configure_optimizers", "before_update", "after_update", "after_evaluation"),
    *("batch_loss", "sample_order", "after_model", "save"),
)


def find_ignored_member(task_class: type[Task]) -> str | None:
    """Describe the first method that looks like one of gradsum's but is never called."""
    classes = [c for c in task_class.__mro__ if c not in Task.__mro__]
    members = {name: value for c in reversed(classes) for name, value in vars(c).items()}
    missing = [name for name in _OPTIONAL if name not in members]
    for name, value in members.items():
        if name in _OPTIONAL:
            continue
        advice = next((text for names, text in _INSTEAD.items() if re.fullmatch(names, name)), None)
        if nearest := difflib.get_close_matches(name, missing, n=1, cutoff=0.88):
            advice = f'did you mean "{nearest[0]}"?'
        if (
            advice
            and inspect.isfunction(value)
            and name[0] != "_"
            and not is_called(name, task_class)
        ):
            return (
                f'{task_class.__name__} defines "{name}", which nothing calls; {advice}\n'
                "To keep the method as it is, start its name with an underscore"
            )
    return None


def overrides(task: Task, name: str) -> bool:
    return getattr(getattr(task, name), "__func__", None) is not getattr(Task, name)


def is_called(name: str, task_class: type[Task]) -> bool:
    """Whether the task's own source may refer to the method."""
    for each in (c for c in task_class.__mro__ if c not in Task.__mro__):
        # A class from a notebook has no file.
        if each.__module__ == "__main__":
            if any(name in names_in(code) for code in map(code_of, vars(each).values()) if code):
                return True
            continue
        try:
            source = inspect.getsource(inspect.getmodule(each) or each)
        except (OSError, TypeError):
            return True
        if re.search(rf"""[."']{name}\b""", source):
            return True
    return False
