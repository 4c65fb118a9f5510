"""A task's optimizers, hooks and their state, driven in this process as the step loop would."""

import json
import math

import pytest
import torch

import gradsum
from small_task import failure_of, request_for

PRELUDE = """
import collections, copy, dataclasses, itertools, logging, threading
from torch import optim
from torch.optim import lr_scheduler as lrs, swa_utils
from home_made import *

class Base(Base):
    def model(self):
        model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1), nn.Linear(4, 2))
        model.register_buffer("scale", torch.ones(()), persistent=False)
        return model
    def step(self, model, batch):
        return model(batch.to(model[0].weight.dtype)).square() * model.scale
"""
WITH_OPTIMIZER = "def configure_optimizers(self, model): return {}\n"
WITH_SCHEDULER = """
checkpointed = ("schedule",)
def configure_optimizers(self, model):
    o = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    self.schedule = {}
    return o
def after_update(self, model):
    self.schedule.step(*[1.0] * isinstance(self.schedule, lrs.ReduceLROnPlateau))
"""
SCHEDULERS = [
    "lrs.ChainedScheduler([lrs.ConstantLR(o, total_iters=5), lrs.ExponentialLR(o, 0.9)])",
    "lrs.ConstantLR(o, total_iters=5)",
    "lrs.CosineAnnealingLR(o, 9)",
    "lrs.CosineAnnealingWarmRestarts(o, 2, 2)",
    "lrs.CyclicLR(o, 0.001, 0.01, 2, mode='exp_range', gamma=0.9)",
    "lrs.CyclicLR(o, 0.001, 0.01, 2, scale_fn=lambda x: 1 / x)",
    "lrs.ExponentialLR(o, np.float64(0.9))",
    "lrs.LambdaLR(o, lambda step: 1 / (1 + step))",
    "lrs.LambdaLR(o, self.lr_factor)",
    "lrs.LambdaLR(o, CountingFactor())",
    "lrs.LinearLR(o)",
    "lrs.MultiplicativeLR(o, lambda step: 0.9)",
    "lrs.MultiStepLR(o, [2, 5, 5])",
    "lrs.OneCycleLR(o, 0.01, total_steps=20)",
    "lrs.PolynomialLR(o, 9)",
    "lrs.ReduceLROnPlateau(o, patience=4)",
    "lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.CosineAnnealingLR(o, 9)], [5])",
    "lrs.StepLR(o, 3)",
    "swa_utils.SWALR(o, 0.001)",
]
OPTIMIZERS = [
    *(
        f"optim.{name}(model.parameters(), lr=0.01)"
        for name in torch.optim.__all__
        if name[0].isupper() and name not in ("LBFGS", "Muon", "Optimizer", "SparseAdam")
    ),
    "[optim.Muon([model[0].weight, model[2].weight]), optim.SGD([model[0].bias], momentum=0.9)]",
    "optim.AdamW(model.named_parameters(), lr=torch.tensor(0.01), fused=True, amsgrad=True)",
    "Untidy(model.parameters())",
    "Lookahead(optim.Adam(model.parameters()))",
    "OwnStateDict(model.parameters())",
]


class Device:
    def __init__(self, workload):
        self.workload, self.update = workload, workload.update
        self.task, self.model = workload._task, workload._model.module
        self.tell(0)
        self.traits = self.update.configure()
        self.save()

    def tell(self, steps, record=""):
        self.steps = steps
        self.workload.set_progress((steps, 0, 10, 20, record, True))

    def train(self, steps):
        workload = self.workload
        for _ in range(steps):
            self.tell(self.steps)
            workload.attributes.mark()
            workload.set_mode("train")
            batch = workload.data.take(request_for(self.steps % 3, 1))
            workload.backward(workload.step(batch, False)[0]["loss"].total)
            assert workload.attributes.changes() == []
            workload.attributes.undo(())
            with torch.no_grad():
                self.update.before_update()
                self.update.step_optimizers()
                self.tell(self.steps + 1)
                self.update.after_update()
            self.model.zero_grad()
        return self

    def save(self):
        tree, tensors = self.update.save()
        assert all(tensor.is_contiguous() for tensor in tensors)
        weights = [tensor.detach().clone() for _, tensor, _ in self.workload.state()]
        return self.steps, weights, tree, [tensor.clone() for tensor in tensors]

    def load(self, saved):
        steps, weights, tree, tensors = saved
        self.tell(steps)
        with torch.no_grad():
            for (_, tensor, _), weight in zip(self.workload.state(), weights, strict=True):
                tensor.copy_(weight)
            self.update.load(tree, [tensor.clone() for tensor in tensors])
        return self


@pytest.fixture
def make_device(make_workload):
    return lambda body, seed=0: Device(make_workload(body, prelude=PRELUDE, seed=seed))


@pytest.fixture
def resumed(make_device):
    """Checks that a load continues exactly, on a new device and on one that has run already."""

    def check(body):
        # The last device's classes are those that a load finds by name.
        first = make_device(body).train(4)
        saved = first.save()
        expected = first.train(4).save()
        assert all(weight.isfinite().all() for weight in expected[1])
        for steps in (2, 7, 0):
            # Another seed, as a resumed run starts from other weights than its `init`.
            other = make_device(body, seed=1).train(steps).load(saved)
            other.load(other.save())
            torch.testing.assert_close(other.train(4).save()[1], expected[1], rtol=0, atol=0)
        return first, other

    return check


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer_continues_exactly(resumed, optimizer):
    resumed(WITH_OPTIMIZER.format(optimizer))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_scheduler_continues_exactly(resumed, scheduler):
    first, other = resumed(WITH_SCHEDULER.format(scheduler))
    assert first.update.learning_rate() == other.update.learning_rate()


@pytest.mark.parametrize("optimizer", ["Untidy", "OwnStateDict"])
def test_state_keeps_its_dtype_beside_bf16_parameters(resumed, optimizer):
    body = WITH_OPTIMIZER.format(f"{optimizer}(model.parameters())")
    resumed(body + "def model(self): return super().model().bfloat16()")


@pytest.mark.parametrize("optimizer", ["optim.SparseAdam(p)", "optim.SGD(p, momentum=0.9)"])
def test_sparse_gradients_may_leave_state(resumed, optimizer):
    resumed(f"""
        def model(self): return nn.Embedding(3, 2, sparse=True)
        def step(self, model, batch): return model(batch.long()).square()
        def configure_optimizers(self, model):
            p = list(model.parameters())
            return {optimizer}
    """)


@pytest.mark.parametrize("optimizer", ["optim.Adam", "OwnStateDict"])
def test_a_group_that_a_hook_adds_is_restored(resumed, optimizer):
    resumed(f"""
        def configure_optimizers(self, model):
            self.optimizer = {optimizer}(model[2].parameters())
            return self.optimizer
        def after_update(self, model):
            if gradsum.progress().steps_done == 3:
                self.optimizer.add_param_group({{"params": model[0].parameters(), "lr": 0.1}})
    """)


@pytest.mark.parametrize("start", [0, 3])
def test_averaged_weights_and_a_scheduler_may_be_made_late(resumed, start):
    first, other = resumed(f"""
        checkpointed = ("average", "schedule")
        average = schedule = None
        def configure_optimizers(self, model):
            self.optimizer = optim.SGD(model.parameters(), lr=0.01)
            self.after_update(model)
            return self.optimizer
        def after_update(self, model):
            if gradsum.progress().steps_done == {start}:
                self.average = swa_utils.AveragedModel(model)
                self.schedule = lrs.CosineAnnealingLR(self.optimizer, 9)
            elif self.average:
                self.average.update_parameters(model)
                self.schedule.step()
    """)
    states = (device.task.average.state_dict() for device in (first, other))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_named_values_keep_their_types(make_device):
    body = """
        checkpointed = ("values",)
        values = None
        def after_update(self, model):
            shared = [torch.arange(6).reshape(2, 3).T]
            self.values = [
                shared, shared, {1: float("inf"), (2, "a"): float("nan")}, {3}, b"\\0" * 300, 1j,
                collections.Counter("aab"), collections.OrderedDict(b=1), collections.deque([1], 4),
                collections.defaultdict(list, a=[1]), np.float32(2), np.ones((9, 9)), torch.half,
                torch.ones(2, dtype=torch.complex128), torch.ones(3).to(torch.float8_e4m3fn),
                torch.ones(0), Projection(torch.ones(1)), torch.Generator().manual_seed(5),
                np.random.default_rng(5), random.Random(5),
            ]
    """
    first = make_device(body).train(1)
    saved, values = first.save(), first.task.values
    loaded = make_device(body).load(saved).task.values
    assert repr(loaded[:-3]) == repr(values[:-3])
    assert loaded[0] is loaded[1]
    assert loaded[0][0].stride() == (1, 3)
    assert torch.equal(loaded[-3].get_state(), values[-3].get_state())
    assert [g.random() for g in loaded[-2:]] == [g.random() for g in values[-2:]]
    assert not {torch.complex128, torch.float8_e4m3fn} & {tensor.dtype for tensor in saved[3]}


def test_saving_copies_neither_the_optimizers_tensors_nor_the_models(make_device):
    device = make_device(WITH_OPTIMIZER.format("optim.Adam(model.parameters())")).train(1)
    states = device.update._optimizers.all[0].state.values()
    own = sorted(tensor.data_ptr() for state in states for tensor in state.values())
    assert sorted(tensor.data_ptr() for tensor in device.update.save()[1]) == own


def test_what_a_hook_changes_is_carried_even_if_not_named(resumed):
    first, other = resumed("""
        def __init__(self):
            self.count, self.history, self.flag, self.total = 0, [], False, torch.zeros(())
            self.lock, self.file = threading.Lock(), None
        def configure_optimizers(self, model):
            self.anchor = model[0].weight.detach().clone()
            return optim.SGD(model.parameters(), lr=0.01)
        def after_update(self, model):
            self.count += 1
            self.history.append(self.count)
            self.total.data.add_(1)
            self.log, self.file = logging.getLogger("x"), threading.Lock()
            if self.count in (2, 3, 7):
                self.flag = not self.flag
            if self.count == 3:
                model[1].p = 0.5
            if self.count in (4, 6):
                model[1].train(self.count == 6)
            model.scale = model.scale * (0.5 if self.flag else 0.9)
            model[0].weight.lerp_(self.anchor, 1 / (self.total + len(self.history)))
    """)
    assert other.task.history == first.task.history == list(range(1, 9))


def test_a_hook_sets_a_parts_mode_for_good_but_not_the_whole_models(make_device):
    device = make_device("""
        def before_update(self, model): model[1].eval()
        def after_update(self, model): model.eval()
    """).train(2)
    device.workload.set_mode("train")
    assert [module.training for module in device.model.modules()] == [True, True, False, True]


def test_a_buffer_that_a_hook_replaces_shows_in_the_state(make_device):
    device = make_device("""
        def model(self):
            model = super().model()
            model.register_buffer("seen", torch.zeros(()))
            return model
        def after_update(self, model): model.seen = model.seen + 1
    """).train(2)
    assert {name: tensor for name, tensor, _ in device.workload.state()}["seen"] == 2


def test_a_task_without_hooks_has_no_state_and_an_empty_tree_changes_nothing(make_device):
    plain = make_device("pass")
    assert (plain.traits, plain.update.save()) == ((False, False, ""), ("", []))
    device = make_device(WITH_SCHEDULER.format("lrs.StepLR(o, 1)"))
    device.update.load("", [])
    assert device.traits == (True, False, "configure_optimizers")
    assert device.update.learning_rate() == 0.01


def test_named_state_is_looked_into_only_in_trial_calls(make_device):
    device = make_device("""
        checkpointed = ("average",)
        def configure_optimizers(self, model): self.average = [torch.zeros(2)]
        def step(self, model, batch):
            self.average[0] += 1
            return model(batch)
    """)
    workload, changed = device.workload, []
    for probing in (False, True):
        workload.set_probing(probing)
        workload.attributes.mark()
        workload.step(workload.data.take(request_for(1)), False)
        changed.append([change.name for change in workload.attributes.changes()])
    assert changed == [[], ["self.average"]]


def test_progress_and_stop(make_device):
    device = make_device("""
        def after_evaluation(self, model, results):
            self.results = results
            gradsum.stop()
    """)
    device.tell(3, json.dumps({"loss": 2.0}))
    now = gradsum.progress()
    assert (now.steps_done, now.total_steps, now.record, now.is_leader) == (
        3,
        20,
        {"loss": 2},
        True,
    )
    device.workload.set_probing(True)
    assert not gradsum.progress().is_leader
    device.update.after_evaluation('{"loss": null}')
    assert math.isnan(device.task.results["loss"])
    assert [device.update.take_stop_request() for _ in range(2)] == [True, False]
    with pytest.raises(gradsum.InputError, match="outside a hook"):
        gradsum.stop()


@pytest.mark.parametrize("loaders", [0, 1])
def test_data_sees_the_step_that_it_is_for(make_workload, loaders):
    body = """
        def sample(self, index): return gradsum.progress().steps_done
        def collate(self, samples): return [*samples, gradsum.progress().steps_done]
        def counts(self, batch): return {"loss": gradsum.progress().steps_done}
    """
    data = make_workload(body, loaders=loaders).data
    batch = data.take(request_for(1, progress=(7, 0, 10, 20, "", False, False, False)))
    assert (batch.collated, data.counts(batch)) == ([7, 7], {"loss": 7})
    assert gradsum.progress().steps_done == 0


SGD = "def configure_optimizers(self, model):\n self.o = optim.SGD(model.parameters())\n"
AVERAGE = "def after_update(self, model): self.twin[0].weight.data.add_(1)\n"
IN_STEP = "def step(self, model, batch):\n {}\n return model(batch)\n"
NAMED = "checkpointed = ['s']\n"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (SGD + " return [self.o], [lrs.StepLR(self.o, 1)]", "return the optimizers alone"),
        (SGD + " return [self.o, lrs.StepLR(self.o, 1)]", "holds a value of type StepLR"),
        (SGD + " return {'optimizer': self.o}", "returned a value of type dict"),
        (WITH_OPTIMIZER.format("optim.LBFGS(model.parameters())"), "LBFGS needs a closure"),
        (WITH_OPTIMIZER.format("WithModes(model.parameters())"), "has train() and eval()"),
        (WITH_OPTIMIZER.format("optim.SGD(nn.Linear(1, 1).parameters())"), "a submodule"),
        (SGD + " self.s = [lrs.StepLR(self.o, 1)]\n return self.o", 'checkpointed = ("s",)'),
        (SGD + " self.o.steps = itertools.count()\n return self.o", '"optimizers[0].steps" holds'),
        (SGD + " self.twin = copy.deepcopy(model)\n" + AVERAGE, "a module that a hook changes"),
        ("def __init__(self): self.twin = self.model()\n" + AVERAGE, "a module that a hook"),
        (SGD + " return self.o\ndef lr_factor(self, step): return 2", "LambdaLR"),
        (SGD + " return self.o\n" + IN_STEP.format("self.o.step()"), "calls an optimizer's step"),
        (
            NAMED + SGD + " self.s = lrs.StepLR(self.o, 9)\n" + IN_STEP.format("self.s.step()"),
            "advances a scheduler",
        ),
        ("checkpointed = 'schedule'", 'write checkpointed = ("schedule",)'),
        ("checkpointed = ['bset']\ndef __init__(self): self.best = 0", 'did you mean "best"?'),
        (NAMED + "def __init__(self): self.s = [lambda: 1]", "can't be stored as plain data"),
        (NAMED + "def __init__(self): self.s = Items(None)", "a value of type Items"),
        (NAMED + "s = 0\ndef after_update(self, model): self.s = object()", "can't be stored"),
        (
            "def after_update(self, model): model[0].bias = nn.Parameter(torch.ones(4))",
            'after_update replaced the parameter "0.bias"',
        ),
        ("def configure_optimizer(self, model): pass", 'mean "configure_optimizers"?'),
        ("def on_validation_epoch_end(self): pass", "gradsum calls after_evaluation"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_mistake_is_refused_by_the_first_update(make_device, body, text):
    is_input_error, message = failure_of(lambda: make_device(body).train(1).save())
    assert text in message
    assert is_input_error


def test_an_error_in_a_hook_names_the_hook(make_device):
    device = make_device("def before_update(self, model): 1 / 0")
    assert "in the task's before_update" in failure_of(lambda: device.train(1))[1]
