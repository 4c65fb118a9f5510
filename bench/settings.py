"""The settings in which gradsum is compared with PyTorch, and those of versus_ddp.py."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from training_run import HIDDEN_10M_PARAMETERS, Table


class Placement(Enum):
    # Each worker has a host. So has each shard, or else it is on a worker's.
    OWN_HOSTS = auto()
    SHARED_HOSTS = auto()
    # `gradsum train`, with a device for each of DDP's ranks.
    ONE_HOST = auto()
    # Workers and shards on loopback.
    LOOPBACK = auto()
    # Workers and a server on loopback. A busy loop takes half of the first worker's core.
    SLOW_WORKER = auto()
    GPU_EMBEDDED = auto()
    GPU_AND_SERVER = auto()


@dataclass(frozen=True)
class Ddp:
    hook: str = ""
    whole_batch_norm: bool = False
    # With a table, a side trains the recommender in place of the setting's model.
    table: Table | None = None

    def __str__(self) -> str:
        if self.table:
            return f"DDP, {self.table}"
        if self.whole_batch_norm:
            return "DDP, synchronised BatchNorm"
        return f"DDP, {self.hook} hook" if self.hook else "DDP"


@dataclass(frozen=True)
class Gradsum:
    wire: str = "fp32"
    native: bool = False
    encrypted: bool = False
    table: Table | None = None
    # By default there is one for each worker that has a host, and otherwise one in all.
    shards: int | None = None

    def __str__(self) -> str:
        if self.table:
            return f"gradsum, {self.table}, {self.shards} shards"
        if self.encrypted:
            return f"gradsum, {self.wire}, encrypted"
        return f"gradsum, {'C++ task' if self.native else self.wire}"


@dataclass(frozen=True)
class Setting:
    title: str
    # The least multiple of the baseline's samples/s that `ours` should reach.
    target: float
    placement: Placement
    model: str = ""
    hidden: tuple[int, ...] = ()
    workers: int = 2
    share: int = 32
    # Both sides clip the gradient to this norm, unless it is 0.
    clip: float = 0
    compiled: bool = False
    # 0 for one host, and infinite for links that are not shaped.
    megabits: float = 0
    # The steps before any is timed, and those by which DDP's bucket size is chosen.
    warm_up: int = 5
    baseline: Ddp | Gradsum = Ddp()
    ours: Gradsum = Gradsum()
    beside: tuple[Ddp | Gradsum, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return self.placement in (Placement.GPU_EMBEDDED, Placement.GPU_AND_SERVER)


_CLUSTER = Setting(
    "10M MLP, 4 workers, 4 shards on own hosts, 500 Mbit/s",
    1.5,
    Placement.OWN_HOSTS,
    "mlp",
    HIDDEN_10M_PARAMETERS,
    workers=4,
    megabits=500,
)
_SHARED = replace(
    _CLUSTER,
    title="10M MLP, a shard on each worker's host",
    target=1.05,
    placement=Placement.SHARED_HOSTS,
)
_CLIPPED = replace(_CLUSTER, title="10M MLP, own hosts, every step clipped", target=1.4, clip=0.01)
_UNSHAPED = replace(
    _SHARED,
    title="10M MLP, 2 workers with shards, 8 samples, unshaped",
    target=1.0,
    workers=2,
    share=8,
    megabits=math.inf,
    warm_up=10,
)
_BATCH_NORM = Setting(
    "50 convolutions, 2 hosts, against BatchNorm per device",
    0.55,
    Placement.SHARED_HOSTS,
    "normed-cnn",
    (16,) * 50,
    megabits=math.inf,
    warm_up=20,
)
_GPU = Setting(
    "One GPU, ResNet-50 in bf16",
    0.98,
    Placement.GPU_EMBEDDED,
    "resnet50",
    workers=1,
    share=128,
    warm_up=20,
)

SETTINGS = {
    "own-hosts": _CLUSTER,
    "shared-hosts": _SHARED,
    "clipping": _CLIPPED,
    "clipping-encrypted": replace(
        _CLIPPED,
        title="10M MLP, own hosts, clipped, encrypted",
        target=1.3,
        ours=Gradsum(encrypted=True),
    ),
    "clipping-shared": replace(
        _SHARED, title="10M MLP, a shard on each worker's host, clipped", clip=_CLIPPED.clip
    ),
    "bf16": replace(
        _CLUSTER,
        title="10M MLP, own hosts, bf16 against a bf16 hook",
        target=1.3,
        baseline=Ddp("bf16"),
        ours=Gradsum("bf16"),
    ),
    "int8": replace(
        _CLUSTER,
        title="10M MLP, own hosts, int8",
        target=5.0,
        ours=Gradsum("int8"),
        beside=(Ddp("powersgd"),),
    ),
    "unshaped-shared": _UNSHAPED,
    "unshaped-own": replace(
        _UNSHAPED,
        title="10M MLP, 2 workers, own hosts, 8 samples, unshaped",
        target=0.85,
        placement=Placement.OWN_HOSTS,
    ),
    "resnet-hosts": Setting(
        "ResNet-18, 2 workers, 2 shards on own hosts, 1 Gbit/s",
        0.95,
        Placement.OWN_HOSTS,
        "resnet18",
        megabits=1000,
    ),
    "transformer": Setting(
        "5M transformer, 2 workers with shards, clipped, 1 Gbit/s",
        1.0,
        Placement.SHARED_HOSTS,
        "small-gpt",
        share=8,
        clip=0.01,
        megabits=1000,
    ),
    "batch-norm": _BATCH_NORM,
    "sync-batch-norm": replace(
        _BATCH_NORM,
        title="50 convolutions, 2 hosts, against synchronised BatchNorm",
        target=1.1,
        baseline=Ddp(whole_batch_norm=True),
    ),
    "mlp-20m": Setting(
        "One host, 2 devices, 20M MLP", 1.15, Placement.ONE_HOST, "mlp", (4096, 4096), warm_up=10
    ),
    "resnet": Setting("One host, 2 devices, ResNet-18", 1.0, Placement.ONE_HOST, "resnet18"),
    "contrastive": Setting(
        "One host, 2 devices, 10M two-tower model, against all_gather",
        1.0,
        Placement.ONE_HOST,
        "towers",
        (2048, 2048, 128),
        share=128,
        warm_up=10,
    ),
    "mlp-235k": Setting(
        "One host, 2 devices, 235K MLP",
        1.0,
        Placement.ONE_HOST,
        "mlp",
        (256, 128),
        warm_up=200,
        beside=(Gradsum(native=True),),
    ),
    "slow-worker": Setting(
        "2 workers, one at half speed, small CNN",
        1.3,
        Placement.SLOW_WORKER,
        "cnn",
        (32, 64, 64),
        share=64,
        warm_up=18,
    ),
    "gpu-embedded": _GPU,
    "gpu-gpt2": replace(
        _GPU,
        title="One GPU, GPT-2 in bf16, clipped, compiled",
        model="gpt2",
        share=16,
        clip=0.01,
        compiled=True,
    ),
    "gpu-server": replace(
        _GPU,
        title="One GPU, ResNet-50 in bf16, a separate CPU server",
        target=0.85,
        placement=Placement.GPU_AND_SERVER,
    ),
}
