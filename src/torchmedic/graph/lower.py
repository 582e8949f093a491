"""From a trace to a program: the passes, in their order."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmedic.graph.constants import fold_constants
from torchmedic.graph.decompose.apply import arranged, decompose
from torchmedic.graph.ir import KEEP, Graph, Node
from torchmedic.graph.options import Options
from torchmedic.graph.passes.caches import grow_caches
from torchmedic.graph.passes.chains import chain_layers
from torchmedic.graph.passes.dead_rows import skip_dead_rows
from torchmedic.graph.passes.duplicates import merge_duplicates
from torchmedic.graph.passes.formulas import join_formulas
from torchmedic.graph.passes.fuse import fuse
from torchmedic.graph.passes.join import join_products, note_siblings
from torchmedic.graph.passes.kernels import Layer, choose_kernels
from torchmedic.graph.passes.outputs import materialise_outputs
from torchmedic.graph.passes.retype import retype
from torchmedic.graph.passes.tile import tile
from torchmedic.graph.program import Declined, Program
from torchmedic.graph.schedule import schedule
from torchmedic.graph.trace.record import Trace
from torchmedic.graph.weights import Copies, WeightGuards
from torchmedic.kernels.operation import Activation

# Gets a native layer, its activation, its input, its residual and its output.
LayerWatcher = Callable[[Layer, Activation | None, Tensor, Tensor | None, Tensor], None]


@dataclass
class Lowered:
    program: Program
    weights: WeightGuards
    layers: list[Layer]
    # The knobs that found something to act on, of those that need a graph to tell.
    effects: set[str]


def lower(
    trace: Trace,
    options: Options,
    shared: "weakref.WeakValueDictionary[Hashable, Any]",
    watcher: LayerWatcher | None = None,
) -> Lowered:
    copies, layers, effects = Copies(shared), list[Layer](), set[str]()

    def compile_graph(graph: Graph, input_count: int) -> Program:
        decompose(graph, options, copies)
        fold_constants(graph, options, copies)
        merge_duplicates(graph)
        if options.fuse:
            join_formulas(graph)
            if fuse(graph, copies):
                effects.add("fuse")
            note_siblings(graph)
        grow_caches(graph)
        if options.is_native and not watcher:
            skip_dead_rows(graph)
        layers.extend(choose_kernels(graph, options, copies))
        if watcher:
            _watch_layers(graph, watcher)
        elif options.fuse:
            join_products(graph)
        chain_layers(graph, joins=options.fuse)
        return schedule(graph, input_count)

    def compile_strip(graph: Graph) -> Callable[[Tensor], Tensor]:
        graph.remove_unused()
        program = compile_graph(graph, 1)

        def run(x: Tensor) -> Tensor:
            if (outputs := program.run([x])) is None:
                raise Declined
            return outputs[0]  # type: ignore[no-any-return]

        return run

    with torch.inference_mode(False), torch.no_grad():
        graph = trace.graph.copy()
        if options.dtype:
            floats = {torch.float64, torch.float32, torch.bfloat16, torch.float16}
            old = {weight.dtype for weight in trace.weights} & floats - {options.dtype}
            retype(graph, old, options.dtype, keeps_outputs=True)
        materialise_outputs(graph)
        fold_constants(graph, options, copies)
        if options.tile_rows and tile(graph, options.tile_rows, compile_strip):
            effects.add("tile")
        program = compile_graph(graph, trace.input_count)
        return Lowered(program, WeightGuards(trace.weights, copies.digests), layers, effects)


def _watch_layers(graph: Graph, watcher: LayerWatcher) -> None:
    def show(node: Node) -> Any:
        if node.op not in ("conv", "packed_linear"):
            return KEEP
        graph.nodes.append(node)
        tensors = [
            each
            and arranged(
                graph,
                each,
                each.meta._replace(dtype=torch.float32, order=tuple(range(each.meta.rank))),
            )
            for each in (*node.args, node)
        ]
        layer, activation = node.kwargs["layers"][0], node.activation

        def call(x: Tensor, residual: Tensor | None, output: Tensor) -> None:
            watcher(layer, activation, x, residual, output)

        graph.add("torch", *tensors, target=call, name="_assert", meta=None)
        return node

    graph.rewrite(show)
