"""Optimizers that keep their state where torch's state_dict and load_state_dict would lose it."""

from dataclasses import dataclass

import torch


@dataclass
class Projection:
    direction: torch.Tensor


class Untidy(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})
        self.steps = 0
        self.start = [p.detach().clone() for p in self.param_groups[0]["params"]]
        self.flat = torch.zeros(4)
        self.halves = self.flat.split(2)

    def step(self):
        self.steps += 1
        self.state["total"] = self.state.get("total", 0.0) + 0.5
        self.halves[self.steps % 2].add_(1)
        rate = 1 / (self.steps + self.state["total"] + self.flat.sum().item())
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["master"] = p.detach().to(torch.float32, copy=True)
                    state["count"] = torch.tensor(2**40)
                    state["projection"] = Projection(p.grad.float().sign())
                state["count"] += 1
                p.velocity = 0.9 * getattr(p, "velocity", 0) + p.grad.float()
                push = p.velocity + state["projection"].direction * (state["count"] % 3)
                state["master"] -= group["lr"] * rate * push
                p.copy_(state["master"])
        for p, start in zip(self.param_groups[0]["params"], self.start, strict=True):
            p.lerp_(start, 0.1)


class OwnStateDict(Untidy):
    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state.pop("steps")
        super().load_state_dict(state)


class Lookahead:
    """Not one of torch's, and its state_dict leaves out the slow weights."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0
        self.slow = {p: p.detach().clone() for g in self.param_groups for p in g["params"]}

    def step(self):
        self.inner.step()
        self.steps += 1
        if self.steps % 3 == 0:
            for p, slow in self.slow.items():
                p.copy_(slow.lerp_(p, 0.5))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class WithModes(torch.optim.SGD):
    def train(self):
        pass

    def eval(self):
        pass


class CountingFactor:
    calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1 / self.calls
