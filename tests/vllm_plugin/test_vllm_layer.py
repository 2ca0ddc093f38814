"""The plug-in's layers without vLLM, against float64: compiled once for any number of tokens, and in a CUDA graph."""

import pytest
import torch
from tiny import distance
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

from peft_adafuse.routing.router import Router
from peft_adafuse.vllm.layer import Banks, JoinedExperts, Routing, why_no_kernels

WIDTH, SIZES = 64, (64, 32, 32)
CLOSE = {torch.float32: 1e-5, torch.bfloat16: 8e-3}


class TwoLayers(nn.Module):
    """The router, then two layers on its input: a joined one with plain weights, and one that does its own product."""

    def __init__(self, device, routed=True, dtype=torch.bfloat16, sizes=SIZES, shared=False):
        super().__init__()
        experts, self.dtype = 4 if routed else 1, dtype
        ranks = [[8, 3, 0, 5][:experts], None, *[[4] * experts] * (len(sizes) - 2)]
        self.parts = [self._part(experts, size, own) for size, own in zip(sizes, ranks, strict=True)]
        self.weight = (torch.randn(sum(sizes), WIDTH) / 8).to(device, dtype)
        self.bias = torch.randn(sum(sizes)).to(device, dtype)
        router = Router(WIDTH, experts, 2, shared=shared) if routed else None
        self.routing = Routing(router, device, dtype, kernels=why_no_kernels(device, dtype) is None)
        self.experts = JoinedExperts("qkv_proj", self.parts, self.routing)

    def _part(self, experts, size, ranks):
        if ranks is None:
            return Banks.blank(experts, WIDTH, size)
        live = (torch.arange(max(ranks)) < torch.tensor(ranks)[:, None])[..., None]
        a, b = (live * torch.randn(experts, max(ranks), features) / 4 for features in (WIDTH, size))
        return Banks(a.to(self.dtype), b.to(self.dtype), ranks)

    def forward(self, x):
        if self.routing.router is not None:
            self.routing.decide(x)
        whole = self.experts.linear(x, self.weight, self.bias, self.routing)
        return whole, self.experts.add(x, functional.linear(x, self.weight, self.bias), self.routing)

    def tokens(self, count):
        return torch.randn(count, WIDTH).to(self.weight)

    def check(self, x, outputs):
        x, router = x.double().cpu(), self.routing.router
        gates = torch.ones(len(x), 1).double()
        if router is not None:
            normed = x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt()
            scores = (normed @ router.weight.double().cpu().T + router.bias.double().cpu()).exp()
            ranked = scores.index_fill(1, torch.tensor(0), torch.inf) if router.shared else scores
            scores = scores * (ranked >= ranked.sort(1).values[:, -2:-1])
            gates = scores / scores.sum(1, keepdim=True)
        added = [torch.einsum("te,ti,eri,ero->to", gates, x, a.double(), b.double()) for a, b, _ in self.parts]
        expected = x @ self.weight.double().cpu().T + self.bias.double().cpu() + torch.cat(added, 1)
        for output in outputs:
            assert distance(output, expected) < CLOSE[self.dtype]


def compiled_once(model, backend):
    """As vLLM does it: traced on a large step with a symbolic size, and with every guard dropped."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    no_guards = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    run = torch.compile(
        model,
        fullgraph=True,
        dynamic=False,
        backend=lambda graph, inputs, **_: counter(graph, inputs),
        options=no_guards,
    )
    torch._dynamo.mark_dynamic(x := model.tokens(70), 0)
    model.check(x, run(x))
    return run, counter


@pytest.mark.slow
@pytest.mark.parametrize("routed", [True, False], ids=["routed", "pinned"])
@torch.no_grad()
def test_one_trace_serves_every_number_of_tokens(device, routed):
    model = TwoLayers(device, routed)
    assert model.experts.kernels
    run, counter = compiled_once(model, "inductor" if device.type == "cuda" and routed else "aot_eager")
    for count in (1, 64, 65, 400):
        x = model.tokens(count)
        model.check(x, run(x))
    assert counter.frame_count == 1


@pytest.mark.slow(oldest=True)
@pytest.mark.parametrize("routed", [True, False], ids=["routed", "pinned"])
@torch.no_grad()
def test_the_pytorch_products_are_traced_once_too(routed):
    model = TwoLayers(torch.device("cpu"), routed, torch.float32)
    assert not model.experts.kernels
    run, counter = compiled_once(model, "aot_eager")
    for count in (1, 2, 400):
        x = model.tokens(count)
        model.check(x, run(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("shared", [False, True])
@torch.no_grad()
def test_a_layer_of_five_parts_follows_the_kernels_route(device, shared):
    model = TwoLayers(device, sizes=(16, 8, 8, 24, 8), shared=shared)
    x = model.tokens(5)
    model.check(x, model(x))


@pytest.mark.parametrize("count", [64, 70])
@torch.no_grad()
def test_padding_that_holds_nan_harms_no_token(device, count):
    model = TwoLayers(device)
    x = model.tokens(count)
    x[-9:] = torch.nan
    model.check(x[:-9], [output[:-9] for output in model(x)])


@pytest.mark.gpu
@pytest.mark.parametrize("routed", [True, False], ids=["routed", "pinned"])
@torch.no_grad()
def test_graphs_that_share_a_pool_route_each_replay_anew(routed):
    model = TwoLayers(torch.device("cuda", 0), routed)
    run, _ = compiled_once(model, "inductor" if routed else "aot_eager")
    pool, captured = torch.cuda.graph_pool_handle(), []
    for count in (400, 65, 64, 1):
        run(x := model.tokens(count))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
            captured.append((graph, x, run(x)))
    for graph, x, outputs in captured * 2:
        x.copy_(model.tokens(len(x)))
        graph.replay()
        model.check(x, outputs)


def test_a_layer_without_its_tokens_route_is_named():
    model = TwoLayers(torch.device("cpu"), dtype=torch.float32)
    x = model.tokens(6)
    with pytest.raises(RuntimeError, match=r"`qkv_proj`.*before the router"):
        model.experts.linear(x, model.weight, None, model.routing)
    model.routing.decide(x[:3])
    with pytest.raises(RuntimeError, match=r"`qkv_proj`.*other tokens"):
        model.experts.linear(x, model.weight, None, model.routing)


@pytest.mark.gpu
@torch.no_grad()
def test_a_layer_that_would_race_with_the_router_is_named():
    """In a graph it would read the route of the replay before."""
    model = TwoLayers(torch.device("cuda", 0))
    model.routing.decide(x := model.tokens(6), "first.q_proj")
    (other := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        model.experts.name = "second.k_proj"
        model.check(x, [model.experts.linear(x, model.weight, model.bias, model.routing)])
        model.experts.name = "first.k_proj"
        with pytest.raises(RuntimeError, match=r"`first.k_proj`.*another stream"):
            model.experts.linear(x, model.weight, None, model.routing)
