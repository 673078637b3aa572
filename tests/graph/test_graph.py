"""What the tracer records."""

import torch
import torch.distributed as dist

import hp
from hp import P
from hp.graph.graph import Kind
from tests.graph.graphs import assert_keeps_results, names, traced
from tests.helpers import line, put, square


def test_a_node_has_its_op_arguments_layouts_and_moves():
    x, w = put(torch.randn(8, 16), None, "x"), put(torch.randn(16, 4), "x")
    graph = traced(lambda x, w: torch.nn.functional.leaky_relu(x @ w, 0.5), x, w)
    product, move, activation = graph.nodes
    assert (product.op, list(product.args)) == (torch.ops.aten.mm.default, graph.inputs)
    assert [symbol.layout for symbol in graph.inputs] == hp.layout_of([x, w])
    assert product.results[0].layout.spec == P(partial="x")
    assert (move.kind, move.collective.kind, move.collective.nbytes) == (Kind.MOVE, "all_reduce", 192)
    assert activation.args == (product.results[0], 0.5) and activation.moved == {product.results[0]: move.results[0]}
    assert graph.outputs == activation.results and activation.line.startswith(__file__)


def test_a_graph_prints_as_code():
    def scaled(x, scale):
        return x.sum(0).mul_(2).exp() * scale

    lines = repr(traced(scaled, put(torch.ones(8, 2), "x"), torch.ones(2, dtype=torch.int64))).splitlines()
    assert [line.partition("  #")[0].strip() for line in lines] == [
        "graph(",
        "%0: f32[8@x, 2],",
        "%1: plain int64[2],",
        "):",
        "%2: f32[2]{sum@x} = aten.sum.dim_IntList(%0, [0])",
        "%2: f32[2]{sum@x} = aten.mul_.Tensor(%2, 2)",
        "%3: f32[2] = all_reduce(%2)",
        "%4: f32[2] = aten.exp.default(%3)",
        "%5: f32[2] = aten.mul.Tensor(%4, %1)",
        "return %5",
    ]


def test_traffic_in_the_middle_of_an_op_parts_it():
    graph = assert_keeps_results(lambda graph: graph, lambda x: x.softmax(0), put(torch.randn(8, 3), "x"))
    assert [node.kind for node in graph.nodes] == [Kind.PART, Kind.MOVE, Kind.PART, Kind.MOVE, Kind.OP]
    assert len({node.number for node in graph.nodes}) == 1
    needs = graph.dependencies()
    assert all(before in needs[after] for before, after in zip(graph.nodes, graph.nodes[1:]))


def test_a_second_reader_of_a_pending_tensor_depends_on_the_first_ones_reduction():
    graph = traced(lambda x: ((y := x.sum(0)).exp(), y.sin()), put(torch.ones(8, 2), "x"))
    assert names(graph) == ["sum", "all_reduce", "exp", "sin"]
    assert graph.nodes[1] in graph.dependencies()[graph.nodes[3]]


def test_a_write_comes_after_the_reads_of_any_alias():
    graph = traced(lambda x: (x[:, :1].exp(), x.t().zero_()), put(torch.ones(8, 2), "x"))
    by_name = dict(zip(names(graph), graph.nodes))
    assert by_name["exp"] in graph.dependencies()[by_name["zero_"]]


def test_backward_ops_have_an_odd_phase_and_their_forward_line():
    def gradient(x):
        y = x.tanh()
        return torch.autograd.grad(y.sum(), x)

    graph = traced(gradient, put(torch.ones(8, requires_grad=True), "x"))
    by_name = dict(zip(names(graph), graph.nodes))
    assert (by_name["tanh"].phase, by_name["tanh_backward"].phase) == (0, 1)
    assert by_name["tanh_backward"].line == by_name["tanh"].line


def test_every_rank_has_the_same_graph_though_their_kernels_differ(gloo):
    def step(x, w, labels):
        def loss(w):
            logits = (x.flip(0) @ w).reshape(-1, 3)
            return torch.nn.functional.cross_entropy(logits, labels) + x[2, 1] * x.sort(0).values.var()

        w.sub_(0.1 * torch.func.grad(loss)(w))
        return hp.gather(w), w.t()[1:].softmax(1)

    for mesh, specs in (line(), (P("x"), P(None, "x"), P("x"))), (square(), (P("x", "y"), P("y", "x"), P("y"))):
        args = hp.distribute((torch.randn(3, 5), torch.randn(5, 3), torch.tensor([0, 2, 1])), mesh, specs)
        for graph in traced(step, *args), hp.jit(step).program(*args).graph:
            seen = [None] * 4
            dist.all_gather_object(seen, (repr(graph), [str(k.outs) for node in graph.nodes for k in node.kernels]))
            assert len({text for text, _ in seen}) == 1
            assert len({tuple(shapes) for _, shapes in seen}) > 1
