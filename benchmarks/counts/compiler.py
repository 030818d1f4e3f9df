"""A backend for `torch.compile` that counts kernels on the meta device, and runs none.

Inductor traces, decomposes and partitions each graph as it does in training. It then lowers the graph and fuses it by
the rules of its Triton backend, and is stopped just before it would write the kernels' source. Each fused node is one
generated kernel, whose bytes are the buffers that Inductor says it reads and writes. All other nodes are calls to
torch's kernels, which the planner's trace counts as they run; it also counts the kernels inside our custom ops.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from lorapipe.models.compiler import INDUCTOR_OPTIONS
from lorapipe.models.opaque import BODIES
from lorapipe.planner.tracing import Kernel, Trace

_SETTINGS = {"cpu_backend": "triton", "fx_graph_cache": False, "compile_threads": 1}
_SETTINGS["joint_graph_constant_folding"] = False  # It takes every result on the meta device for a constant.


class _Scheduled(BaseException):
    """Not an `Exception`, which Inductor would report as a failure."""


class CompilableTrace(Trace):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, torch runs the function uncompiled."""
        return True


class CountingBackend:
    trace: Trace
    """Where the kernels go. Set it before each call of the compiled code."""

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, inner_compile=self._counted, config_patches=INDUCTOR_OPTIONS | _SETTINGS)

    def _counted(self, graph: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[[list[Any]], Any]:
        generated, called = _schedule(graph, inputs, options)

        def run(arguments: list[Any]) -> Any:
            self.trace.kernels += generated
            return _Interpreter(graph, called).boxed_run(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, called: set[str]) -> None:
        super().__init__(graph)
        self._called = called

    def run_node(self, node: fx.Node) -> Any:
        name = node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""
        if name not in BODIES and node.name not in self._called:
            with _disable_current_modes():
                return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return BODIES.get(name, node.target)(*args, **kwargs)


def _schedule(graph: fx.GraphModule, inputs: Sequence[Any], options: Any) -> tuple[list[Kernel], set[str]]:
    """The generated kernels, and the names of the graph's nodes that stay calls."""
    generated, called = [], set()

    def note(nodes: list[Any]) -> list[Any]:
        for node in nodes:
            if isinstance(node, ExternKernelSchedulerNode):
                called.add(node.node.fx_node.name if hasattr(node.node, "fx_node") else "")
            elif not isinstance(node, NopKernelSchedulerNode):
                generated.append(Kernel(0, node.get_read_write_buffers_sizes()))
        raise _Scheduled

    on_cpu, cpu_inputs = _on_cpu(graph, inputs)
    with suppress(_Scheduled), inductor.patch(_post_fusion_custom_pass=note), V.set_fake_mode(detect_fake_mode(inputs)):
        compile_fx_inner(on_cpu, cpu_inputs, is_backward=options.get("is_backward", False))
    matmuls = {
        node.name for node in graph.graph.nodes if str(node.target).split(".")[1:2] in (["mm"], ["addmm"], ["bmm"])
    }
    if missing := matmuls - called:
        raise RuntimeError(f"These matmuls would not be counted: {sorted(missing)}")
    return generated, called


def _on_cpu(graph: fx.GraphModule, inputs: Sequence[Any]) -> tuple[fx.GraphModule, list[Any]]:
    """Inductor generates nothing for the meta device."""

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    copied, mode = fx.GraphModule(graph, copy.deepcopy(graph.graph)), detect_fake_mode(inputs)
    for node in copied.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
    copied.recompile()
    with mode:
        values = tree_map(moved, [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")])
    FakeTensorProp(copied, mode).propagate_dont_convert_inputs(*values)
    return copied, values
