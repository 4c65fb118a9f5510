"""One process of the PyTorch baseline: ddp_rank.py PLAN.json RANK

It first times the plan's bucket sizes and two scheduling policies, and then trains with the best
until it is killed. Each rank writes down that choice and when each step ends. One rank alone is a
plain loop, with no DDP.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from functools import cache
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from ddp_problems import Problem, make_problem

POWER_SGD_RANK = 4


def wrap(model: nn.Module, bucket_mib: float, hook: str) -> nn.Module:
    parallel = nn.parallel.DistributedDataParallel(
        model,
        bucket_cap_mb=bucket_mib,
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        init_sync=False,  # Every rank builds the same weights.
    )
    if hook == "bf16":
        parallel.register_comm_hook(None, default_hooks.bf16_compress_hook)
    elif hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=POWER_SGD_RANK, start_powerSGD_iter=2
        )
        parallel.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return parallel


def train(plan: dict[str, Any], rank: int, problem: Problem, bucket_mib: float) -> Iterator[float]:
    """Yields the time after each step."""
    device, ranks, share = torch.device(plan["device"]), plan["ranks"], plan["share"]
    torch.manual_seed(0)
    model = problem.model().to(device)
    optimizer = problem.optimizer(model)
    if ranks > 1:
        model = wrap(model, bucket_mib, plan["hook"])
    order = torch.randperm(problem.size)[rank::ranks].tolist()
    for step in count():
        first = step % (len(order) // share) * share
        batch = problem.batch(order[first : first + share])
        if device.type == "cuda":
            batch = [field.pin_memory().to(device, non_blocking=True) for field in batch]
        with torch.autocast(device.type, torch.bfloat16, enabled=plan["bf16"]):
            loss = problem.loss(model, batch)
        torch.autograd.backward(loss)
        if plan["clip"]:
            nn.utils.clip_grad_norm_(model.parameters(), plan["clip"], foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        yield time.time()


def schedule_as(policy: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))


def tune(plan: dict[str, Any], rank: int, problem: Problem) -> tuple[float, int]:
    """Returns the best bucket size and policy.

    Where cores are few, Gloo's polling thread can spin on a lock whose holder it has preempted.
    SCHED_BATCH prevents that.
    """

    @cache
    def step_seconds(bucket_mib: float, policy: int) -> float:
        schedule_as(policy)
        # DDP lays its buckets out afresh in the second step.
        ends = islice(train(plan, rank, problem, bucket_mib), 2, 3 + plan["trial_steps"])
        median = statistics.median(b - a for a, b in pairwise(ends))
        agreed = torch.tensor(median, device=plan["device"])
        dist.broadcast(agreed, 0)
        return agreed.item()

    bucket_mib = min(plan["buckets_mib"], key=lambda size: step_seconds(size, os.SCHED_BATCH))
    policies = (os.SCHED_BATCH, os.SCHED_OTHER)
    return bucket_mib, min(policies, key=lambda policy: step_seconds(bucket_mib, policy))


def main() -> None:
    path, rank = Path(sys.argv[1]), int(sys.argv[2])
    plan = json.loads(path.read_text())
    torch.set_num_threads(1)
    if plan["ranks"] > 1:
        backend = "nccl" if plan["device"] == "cuda" else "gloo"
        store = path.with_name("store").as_uri()
        dist.init_process_group(backend, init_method=store, rank=rank, world_size=plan["ranks"])
    problem = make_problem(plan)
    bucket_mib, policy = tune(plan, rank, problem) if plan["ranks"] > 1 else (0, os.SCHED_OTHER)
    schedule_as(policy)
    choice = f"{bucket_mib} MiB{', batch' if policy == os.SCHED_BATCH else ''}"
    path.with_name(f"choice{rank}").write_text(choice)
    with path.with_name(f"ends{rank}").open("w", buffering=1) as ends:
        for end in train(plan, rank, problem, bucket_mib):
            ends.write(f"{end}\n")


if __name__ == "__main__":
    main()
