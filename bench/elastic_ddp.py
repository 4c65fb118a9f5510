"""recovery.py's baseline, for torchrun: elastic_ddp.py FOLDER BATCH_SIZE HIDDEN...

It restarts as cheaply as it can: the data is random, and there is a checkpoint after every step.
"""

import ctypes
import os
import signal
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # torchrun gives each process a session of its own, which the benchmark's clean-up would miss.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    folder, (batch_size, *hidden) = Path(sys.argv[1]), map(int, sys.argv[2:])
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = (folder / f"store{restarts}").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    (folder / f"rank{rank}.pid").write_text(str(os.getpid()))

    model = nn.Sequential()
    for inputs, outputs in pairwise([784, *hidden]):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    model.append(nn.Linear(hidden[-1], 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        weights, state = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    images, labels = torch.rand(batch_size // ranks, 784), torch.randint(10, [batch_size // ranks])

    with (folder / ("restarted.times" if restarts else "first.times")).open("a") as times:
        stop = torch.zeros(1)
        while not stop:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(parallel(images), labels))
            optimizer.step()
            if rank == 0:
                print(time.time(), file=times, flush=True)
                torch.save((model.state_dict(), optimizer.state_dict()), folder / "partial.pt")
                (folder / "partial.pt").replace(checkpoint)
                stop += (folder / "stop").exists()
            dist.broadcast(stop, 0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
