"""How the machine's cores have been used, from /proc/stat."""

import os
from pathlib import Path
from typing import NamedTuple


class CpuSeconds(NamedTuple):
    busy: float
    # What the hypervisor gave to other guests.
    stolen: float


def cpu_seconds() -> CpuSeconds:
    with Path("/proc/stat").open() as stat:
        user, nice, system, _, _, irq, soft_irq, steal = map(int, next(stat).split()[1:9])
    tick = os.sysconf("SC_CLK_TCK")
    return CpuSeconds((user + nice + system + irq + soft_irq) / tick, steal / tick)


def process_seconds(pid: int) -> float:
    """The processor time of all its threads so far."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
