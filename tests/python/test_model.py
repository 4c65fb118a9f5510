import pytest
import torch
from torch import nn

from gradsum import InputError
from gradsum._model import Model
from tasks.faulty import Pretrained

CPU = torch.device("cpu")


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return {"version": 1}


class HidesParameters(nn.Linear):
    def state_dict(self, **options):
        return {}


class FreezesItsNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()


def modes(model):
    return [module.training for module in model.module]


def test_the_state_lists_a_tied_tensor_under_each_name():
    layer = nn.Linear(2, 2, bias=False)
    state = Model(nn.Sequential(layer, layer, nn.BatchNorm1d(2, affine=False)), CPU).state
    assert [(name, is_buffer) for name, _, is_buffer in state[:3]] == [
        ("0.weight", False),
        ("1.weight", False),
        ("2.running_mean", True),
    ]
    assert state[0][1] is state[1][1] is layer.weight


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: None, "returned None"),
        (WithExtraState, "_extra_state"),
        (lambda: nn.LazyLinear(2), "lazy"),
        (lambda: HidesParameters(2, 2), '"weight" is missing'),
        (lambda: nn.Sequential(nn.DataParallel(nn.Linear(2, 2))), "wrapped in DataParallel"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(make, expected):
    with pytest.raises(InputError, match=expected):
        Model(make(), CPU)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Sequential(nn.Tanh().eval(), nn.Tanh()), [False, True]),
        (lambda: nn.Sequential(nn.Tanh(), nn.Tanh()).eval(), [True, True]),
        (lambda: FreezesItsNorm(nn.Tanh(), nn.Tanh()), [False, True]),
    ],
)
def test_training_keeps_the_modes_that_the_task_chose(make, expected):
    model = Model(make(), CPU)
    model.set_mode("eval")
    assert modes(model) == [False, False]
    model.set_mode("train")
    assert modes(model) == expected


@pytest.mark.parametrize("wrap", [lambda loaded: loaded, nn.Sequential])
def test_a_model_in_eval_mode_trains_once_it_has_a_new_head(wrap):
    loaded = nn.Sequential(nn.Dropout(), nn.Linear(2, 2)).eval()
    loaded[1] = nn.Linear(2, 1)
    model = Model(wrap(loaded), CPU)
    model.set_mode("train")
    assert all(module.training for module in model.module.modules())


def test_a_frozen_pretrained_part_stays_in_eval_mode():
    backbone = Pretrained.from_pretrained().requires_grad_(False)
    model = Model(nn.Sequential(backbone, nn.Linear(6, 1)), CPU)
    model.set_mode("train")
    assert modes(model) == [False, True]


def test_a_replaced_parameter_is_refused():
    model = Model(nn.Linear(2, 2), CPU)
    model.module.bias = nn.Parameter(torch.zeros(2))
    with pytest.raises(InputError, match='replaced the parameter "bias"'):
        model.settle_buffers()


def test_dropout_can_be_switched_off_and_on_again():
    attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5)
    model = Model(nn.Sequential(attention, nn.RReLU(), nn.BatchNorm1d(3)), CPU)
    inputs = torch.randn(5, 3, 4)
    model.set_mode("train_without_dropout")
    assert torch.equal(model.module(inputs), model.module(inputs))
    assert model.module[2].training
    model.set_mode("train")
    assert attention.self_attn.dropout == 0.5
    assert all(module.training for module in model.module.modules())


def test_replaced_buffers_settle_into_the_listed_tensors():
    norm = nn.BatchNorm1d(1)
    model, mean, variance = Model(norm, CPU), norm.running_mean, norm.running_var
    norm.running_mean, norm.running_var = variance, mean
    model.settle_buffers()
    assert norm.running_mean is mean
    assert (mean.item(), variance.item()) == (1, 0)

    norm.running_mean = torch.zeros(2)
    with pytest.raises(InputError, match='"running_mean"'):
        model.settle_buffers()


def test_one_value_per_channel_is_allowed_only_while_batch_norm_is_shared(make_workload):
    workload, norm = make_workload(), nn.BatchNorm1d(2)
    workload.sync_batch_norm(True)
    norm(torch.ones(1, 2))
    workload.sync_batch_norm(False)
    with pytest.raises(ValueError, match="more than 1 value"):
        norm(torch.ones(1, 2))
