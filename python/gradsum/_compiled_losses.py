"""Keeps the calls of torch's mean losses in sight of worker/model/mean_losses.h.

Compiled code makes no calls of operators. So in a step on a part of a batch, each graph that
torch.compile captures is cut before its first mean loss. The backend compiles the first part, and
the rest, which is usually just the loss, runs as it is. Neither a graph break nor a cache of the
backend is involved. Dynamo's guards cover the dispatch key under which losses are noted, so a step
on a whole batch has its own, uncut graph.
"""

import functools
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import fx

from gradsum import _core

_LOSS_NAME = re.compile(r"_loss|cross_entropy|kl_div")


def running_node(frame: FrameType) -> fx.Node | None:
    """The node of a graph's uncompiled part that this frame is running, if it is such a frame."""
    return frame.f_locals["n"] if frame.f_code is _Tail.run_node.__code__ else None


def when_compiling(action: Callable[[], None]) -> None:
    """Call `action` before anything is compiled, without the seconds of importing the compiler."""
    if "torch._dynamo" in sys.modules:
        action()
        return
    compile_ = torch.compile

    @functools.wraps(compile_)
    def first_compile(*arguments: Any, **options: Any) -> Any:
        if torch.compile is first_compile:
            torch.compile = compile_
            action()
        return compile_(*arguments, **options)

    torch.compile = first_compile


@functools.cache
def cut_graphs_at_losses() -> None:
    from torch._dynamo.output_graph import OutputGraph

    call_backend = OutputGraph.call_user_compiler

    def call_user_compiler(
        self: OutputGraph, gm: fx.GraphModule, example_inputs: list[torch.Tensor]
    ) -> Any:
        cut = _find_cut(gm, example_inputs) if _core.is_noting_mean_losses() else None
        if cut is None:
            return call_backend(self, gm, example_inputs)
        tail = _cut_off_tail(gm, cut)
        head = call_backend(self, gm, example_inputs)
        return lambda *inputs: _Tail(gm, graph=tail).run(*inputs, *head(*inputs))

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign]


class _Tail(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        """Overridden only so that running_node can recognize the frame."""
        return super().run_node(n)


def _calls_mean_loss(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "get_attr":
        inner = getattr(module, str(node.target), None)  # such as a checkpointed function
        return isinstance(inner, fx.GraphModule) and any(
            _calls_mean_loss(inner, n) for n in inner.graph.nodes
        )
    words = [word for word in (*node.args, *node.kwargs.values()) if isinstance(word, str)]
    is_loss = node.op == "call_function" and _LOSS_NAME.search(getattr(node.target, "__name__", ""))
    return bool(is_loss) and not {"none", "sum"}.intersection(words)


def _find_cut(module: fx.GraphModule, inputs: list[torch.Tensor]) -> int | None:
    """The position of the first node that is to run uncompiled."""
    nodes = list(module.graph.nodes)
    # After a graph break, a loss's value may be an input.
    derived = {
        node
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        if isinstance(value, torch.Tensor) and _core.derives_from_mean_loss(value)
    }
    uses = (
        _calls_mean_loss(module, n) or derived.intersection(n.all_input_nodes) for n in nodes[:-1]
    )
    cut = next((position for position, used in enumerate(uses) if used), None)
    while cut is not None and (earlier := _first_open_node(nodes, cut)) is not None:
        cut = earlier
    return cut


def _first_open_node(nodes: list[fx.Node], cut: int) -> int | None:
    """A node before the cut that sets the grad mode for later nodes, or gives them a non-tensor."""
    grad_modes = [i for i in range(cut) if nodes[i].target is torch._C._set_grad_enabled]
    if len(grad_modes) % 2 == 1:
        return grad_modes[-1]
    tail = set(nodes[cut:])
    for position, node in enumerate(nodes[:cut]):
        can_cross = isinstance(node.meta.get("example_value"), torch.Tensor | torch.SymInt)
        if (
            node.op not in ("placeholder", "get_attr")
            and not can_cross
            and tail.intersection(node.users)
        ):
            return position
    return None


def _cut_off_tail(module: fx.GraphModule, cut: int) -> fx.Graph:
    """The tail takes the module's inputs, and then what the module now returns."""
    graph, nodes = module.graph, list(module.graph.nodes)
    moved = [node for node in nodes[cut:] if node.op != "placeholder"]
    needed = [n for n in nodes[:cut] if n.op != "placeholder" and set(moved).intersection(n.users)]
    crossing = [node for node in needed if node.op != "get_attr"]
    tail = fx.Graph()
    copies = {n: tail.placeholder(n.name) for n in (*graph.find_nodes(op="placeholder"), *crossing)}
    for node in (*(node for node in needed if node.op == "get_attr"), *moved):
        copies[node] = tail.node_copy(node, copies.__getitem__)
    for node in reversed(moved):
        graph.erase_node(node)
    graph.output(tuple(crossing))
    module.recompile()
    return tail
