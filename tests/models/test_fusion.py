"""`enable_fusion`: the graphs that it makes, and their values."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config, metrics
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import fp8blk
from fp8blk._fusion.rewrites import fuse
from support.oracle import assert_same_bits
from support.tiny_models import TOKENS, distance, logits, make_model

pytestmark = pytest.mark.slow

K = 256
# A rounding to bf16 that is skipped moves about one code in twenty to its neighbour.
FUSED_TOLERANCE = 0.03


@pytest.fixture(autouse=True)
def fusion(fresh_compiler):
    fp8blk.enable_fusion()
    with torch.no_grad(), config.patch(fx_graph_cache=False):
        yield
    fp8blk.enable_fusion(False)


def counts(graph):
    """Our ops, and a step of each pattern that they replace. torch 2.10 spells SiLU with a sigmoid."""
    calls = (str(node.target) for node in graph.nodes if node.op == "call_function")
    names = (call.replace("aten.sigmoid", "aten.exp").split(".") for call in calls)
    return Counter(
        name[1] for name in names if name[0] == "fp8blk" or name[:2] in (["aten", "rsqrt"], ["aten", "exp"])
    )


def compile_and_run(function, *calls, **keywords):
    """The counts of each graph that Inductor compiled, and each call's results."""
    graphs = []
    with config.patch(post_grad_custom_post_pass=lambda graph: graphs.append(counts(graph))):
        compiled = torch.compile(function, fullgraph=True, **keywords)
        return graphs, [compiled(*arguments) for arguments in calls]


def rewrite_and_run(function, *arguments):
    """The counts of the graph after our pass, and its results. Quicker, as no code is generated."""
    ours, found = config.post_grad_custom_pre_pass, []

    def rewritten(module, _):
        ours(module.graph)
        found.append(counts(module.graph))
        module.recompile()
        return make_boxed_func(module)

    backend = aot_autograd(fw_compiler=rewritten, decompositions=select_decomp_table())
    results = torch.compile(function, backend=backend, fullgraph=True)(*arguments)
    return found[0], results


def linear(n=128, k=K, **recipe):
    return fp8blk.nn.Linear.from_float(torch.nn.Linear(k, n, dtype=torch.bfloat16), **recipe)


def rms_norm(x, weight):
    """As transformers spells it."""
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def activations(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


class Block(torch.nn.Module):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.weight = torch.nn.Parameter(activations(K).to(dtype))
        self.gate_up, self.other, self.down = linear(2 * 384), linear(), linear(K, 384)

    def forward(self, x, residual):
        h = x + residual
        normed = rms_norm(h, self.weight)
        gate, up = self.gate_up(normed).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up), self.other(normed), h


BLOCK_OPS = {"rms_norm_quantize": 1, "gemm_silu_mul_quantize": 1, "gemm": 2}


def assert_block_is_right(block, arguments, results):
    *products, h = block(*arguments)
    assert_same_bits(results[2], h)
    for result, expected in zip(results, products, strict=False):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert distance(result, expected) < 2 * FUSED_TOLERANCE


def test_a_block_is_fused_and_compiles_once_for_every_m(device):
    block = Block().to(device)
    calls = [
        (activations(2, m, K, device=device), activations(2, m, K, device=device)) for m in (8, 5, 7, 33)
    ]
    metrics.reset()
    graphs, results = compile_and_run(block, *calls, dynamic=True)
    assert graphs == [BLOCK_OPS]
    assert metrics.generated_kernel_count == 0  # nothing is copied between our ops
    for arguments, result in zip(calls, results, strict=True):
        assert_block_is_right(block, arguments, result)


def packaged(program, folder):
    """The program through AOTInductor, or None on a torch where that must be refused."""
    path = str(folder / "program.pt2")
    if torch.__version__ < "2.12":
        with pytest.raises(Exception, match=r"fp8blk\.\w+: AOTInductor .* wrong dtype; use torch 2\.12"):
            torch._inductor.aoti_compile_and_package(program, package_path=path)
        return None
    return torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(program, package_path=path)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_aotinductor_package_runs(tmp_path, dtype):
    def inputs(m):
        return activations(m, K).to(dtype), activations(m, K).to(dtype)

    block, graphs, m = Block(dtype), [], torch.export.Dim("m", min=2)
    program = torch.export.export(block, inputs(5), dynamic_shapes=({0: m}, {0: m}))
    with config.patch(post_grad_custom_post_pass=lambda graph: graphs.append(counts(graph))):
        package = packaged(program, tmp_path)
    if package is not None:
        assert graphs == [BLOCK_OPS]
        arguments = inputs(9)
        assert_block_is_right(block, arguments, package(*arguments))


@pytest.mark.parametrize(("fusion_is_on", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_an_aotinductor_package_keeps_the_dtype_of_a_call(tmp_path, fusion_is_on, dtype):
    class Calls(torch.nn.Module):
        def forward(self, *operands):
            return fp8blk.gemm(*operands, out_dtype=dtype), fp8blk.dequantize(*operands[:2], dtype=dtype)

    fp8blk.enable_fusion(fusion_is_on)
    operands = (*fp8blk.quantize(activations(4, K)), *fp8blk.quantize_weight(activations(128, K)))
    if (package := packaged(torch.export.export(Calls(), operands), tmp_path)) is not None:
        for result, expected in zip(package(*operands), Calls()(*operands), strict=True):
            assert_same_bits(result, expected)


@pytest.mark.parametrize(("backend", "expected"), [("reference", "gemm"), ("weight_only", "linear")])
def test_weight_only_linears_stay_whole(backend, expected):
    weight = fp8blk.quantize_weight(activations(K, K))

    def twice(x):
        with fp8blk.config(backend):
            return fp8blk.linear(x, *weight), fp8blk.linear(x, *weight)

    graph = make_fx(twice, tracing_mode="fake", _allow_non_fake_inputs=True)(activations(5, K)).graph
    fuse(graph)
    assert counts(graph)[expected] == 2


def test_a_transformers_model():
    model = fp8blk.convert(make_model("llama"))
    ops, result = rewrite_and_run(lambda tokens: model(tokens, use_cache=False).logits, TOKENS)
    # o_proj and down_proj stay whole, and the last norm feeds the bf16 head.
    assert ops == {"rms_norm_quantize": 4, "gemm": 10, "linear": 4, "exp": 2, "rsqrt": 1}
    assert distance(result, logits(model)) < 0.1


def inverse_rms(x, dim=-1):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-5)


NORM, SILU = {"rms_norm_quantize": 1, "gemm": 1}, {"silu_mul_quantize": 1, "gemm": 1}
UNFUSED_NORM, UNFUSED_SILU = {"rsqrt": 1, "linear": 1}, {"exp": 1, "linear": 1}
# Each takes x [K, K], y [K, 2K] and a weight [K].
PRODUCERS = {
    "F.rms_norm": (lambda x, y, w: F.rms_norm(x, (K,), w, 1e-5), NORM),
    "x * x": (
        lambda x, y, w: (
            (x.float() * torch.rsqrt(1e-5 + (x.float() * x.float()).mean(1, True))).bfloat16() * w
        ),
        NORM,
    ),
    "reshaped": (lambda x, y, w: rms_norm(x.view(4, -1, K), w).view(2, -1, K), NORM),
    "one row": (lambda x, y, w: rms_norm(x[0] + x[1], w), NORM),
    "broadcast residual": (lambda x, y, w: rms_norm(x + w, w), NORM),
    "scaled residual": (lambda x, y, w: rms_norm(torch.add(x, x.T, alpha=3), w), NORM),
    "over columns": (lambda x, y, w: w * (x * inverse_rms(x, 0)), UNFUSED_NORM),
    "another's rms": (lambda x, y, w: w * (x * inverse_rms(x * 2)), UNFUSED_NORM),
    "weight for each row": (lambda x, y, w: w[:, None] * (x * inverse_rms(x)), UNFUSED_NORM),
    "computed weight": (lambda x, y, w: rms_norm(x, 1 + w), UNFUSED_NORM),
    "slices": (lambda x, y, w: F.silu(y[:, :K]) * y[:, K:], SILU),
    "sigmoid": (lambda x, y, w: (lambda g, u: u * (g * g.sigmoid()))(*y.split([K, K], dim=1)), SILU),
    "up first": (lambda x, y, w: F.silu(y[:, K:]) * y[:, :K], UNFUSED_SILU),
    "overlapping": (lambda x, y, w: F.silu(y[:, :K]) * y[:, 1 : K + 1], UNFUSED_SILU),
    "interleaved": (lambda x, y, w: F.silu(y[:, ::2]) * y[:, 1::2], UNFUSED_SILU),
    "two tensors": (lambda x, y, w: F.silu(x) * y[:, K:], UNFUSED_SILU),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_what_is_fused_and_what_only_looks_like_it(name):
    (producer, expected_ops), layer = PRODUCERS[name], linear()
    arguments = activations(K, K), activations(K, 2 * K), activations(K)
    ops, result = rewrite_and_run(lambda *inputs: layer(producer(*inputs)), *arguments)
    expected = layer(producer(*arguments))
    assert ops == expected_ops
    assert result.shape == expected.shape and distance(result, expected) < FUSED_TOLERANCE


def test_a_norm_that_is_needed_anyway_is_only_quantized_once():
    layers, weight = (
        [linear(), linear(64), linear(block_size=(1, 32)), linear(scale_format="pow2")],
        activations(K),
    )

    def function(x):
        return x, *(layer(x) for layer in layers)

    ops, results = rewrite_and_run(lambda x: function(rms_norm(x, weight)), activations(2, 5, K))
    assert ops == {"rsqrt": 1, "quantize": 1, "gemm": 2, "linear": 2}
    for result, expected in zip(results, function(results[0]), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("product_keywords", "keywords", "is_returned", "is_joined"),
    [
        ({}, {}, False, True),
        ({"out_dtype": torch.float16}, {"scale_format": "ue8m0", "scale_layout": "row"}, False, True),
        ({}, {}, True, False),
        ({"bias": torch.ones(2 * K)}, {}, False, True),
        ({}, {"group_size": 64}, False, False),
        ({}, {"eps": 0.5}, False, False),
    ],
)
def test_a_product_joins_the_activation_that_alone_reads_it(
    product_keywords, keywords, is_returned, is_joined
):
    weight = fp8blk.quantize_weight(activations(2 * K, K))

    def function(a, a_scales):
        gate_up = fp8blk.gemm(a, a_scales, *weight, **product_keywords)
        return *fp8blk.silu_mul_quantize(gate_up, **keywords), *[gate_up] * is_returned

    tokens = fp8blk.quantize(activations(5, K))
    ops, results = rewrite_and_run(function, *tokens)
    assert ops == ({"gemm_silu_mul_quantize": 1} if is_joined else {"gemm": 1, "silu_mul_quantize": 1})
    for result, expected in zip(results, function(*tokens), strict=True):
        assert_same_bits(result, expected)
        assert result.stride() == expected.stride()


def test_recipes_without_a_fused_quantizer_are_left():
    per_channel, static, weight = linear(block_size=(1, -1)), linear(), activations(K)
    static.load_state_dict({"input_scale": torch.tensor(0.1)}, strict=False)
    ops, _ = rewrite_and_run(
        lambda x, y: (per_channel(rms_norm(x, weight)), static(rms_norm(y, weight))),
        activations(3, K),
        activations(3, K),
    )
    assert ops == {"rsqrt": 2, "linear": 2}


def test_a_call_of_quantize_keeps_its_keywords_and_a_product_its_options():
    x, weight, layer = activations(2, 5, K), activations(K), linear()
    keywords = {"group_size": 64, "scale_format": "ue8m0", "scale_layout": "column"}
    ops, results = rewrite_and_run(lambda x: fp8blk.quantize(rms_norm(x, weight), **keywords), x)
    assert ops == {"rms_norm_quantize": 1}
    for result, expected in zip(
        results, fp8blk.rms_norm_quantize(x, weight, norm_eps=1e-5, **keywords), strict=False
    ):
        assert_same_bits(result, expected)
        assert result.stride() == expected.stride()

    options = []
    with (
        config.patch(
            post_grad_custom_post_pass=lambda graph: options.extend(
                n.kwargs.get("options") for n in graph.nodes
            )
        ),
        fp8blk.config(batch_invariant=True),
    ):
        torch.compile(lambda x: layer(rms_norm(x, weight)))(x)
    assert set(options) == {None, 0x10}


def test_the_users_pass_runs_first_and_is_restored():
    class Theirs(CustomGraphPass):
        def __call__(self, graph):
            seen.append(counts(graph))

        def uuid(self):
            return "theirs"

    alone, seen, theirs, layer = config.post_grad_custom_pre_pass.uuid(), [], Theirs(), linear()
    fp8blk.enable_fusion(False)
    with config.patch(post_grad_custom_pre_pass=theirs):
        fp8blk.enable_fusion()
        fp8blk.enable_fusion()
        assert alone and config.post_grad_custom_pre_pass.uuid() not in (None, alone)
        ops, _ = rewrite_and_run(lambda x: layer(x) + layer(x), activations(3, K))
        assert (seen, ops) == ([{"linear": 2}], {"quantize": 1, "gemm": 2})
        fp8blk.enable_fusion(False)
        assert config.post_grad_custom_pre_pass is theirs
    with config.patch(post_grad_custom_pre_pass=lambda graph: None):
        fp8blk.enable_fusion()
        assert config.post_grad_custom_pre_pass.uuid() is None
        fp8blk.enable_fusion(False)


class DenseLayer(torch.nn.Module):
    """From one attention to the next."""

    def __init__(self, **recipe):
        super().__init__()
        self.norms = torch.nn.ParameterList(1 + activations(K) / 4 for _ in range(2))
        shapes = [(K, 128), (2 * 384, K), (K, 384), (512, K)]
        self.output, self.gate_up, self.down, self.qkv = (linear(*shape, **recipe) for shape in shapes)
        self.output.bias = self.gate_up.bias = self.down.bias = None

    def forward(self, x, residual, *also):
        attended = self.output(x)
        h = residual + attended
        gate, up = self.gate_up(rms_norm(h, self.norms[0])).chunk(2, dim=-1)
        total = self.down(F.silu(gate) * up) + h
        others = {"attended": attended, "h": h, "gate": gate}
        return self.qkv(rms_norm(total, self.norms[1])), total, *(others[name] for name in also)


APART = {"linear": 1, "rms_norm_quantize": 2, "gemm_silu_mul_quantize": 1, "gemm": 2}


@pytest.fixture
def chain_kernel(monkeypatch):
    monkeypatch.setattr("fp8blk._fusion.layer_chain.architecture", lambda device: "sm90")


@pytest.mark.parametrize("leading", [(5,), (2, 3)])
@pytest.mark.parametrize(
    ("also", "expected"),
    [
        ((), {"_layer_chain": 1}),
        (("attended",), APART),
        (("h",), APART),
    ],
)
def test_a_dense_layer_is_one_op_unless_others_read_its_steps(device, chain_kernel, leading, also, expected):
    layer = DenseLayer().to(device)
    arguments = activations(*leading, 128, device=device), activations(*leading, K, device=device), *also
    found, results = rewrite_and_run(layer, *arguments)
    assert found == expected
    for result, eager in zip(results, layer(*arguments), strict=True):
        assert (result.shape, result.dtype) == (eager.shape, eager.dtype)
        assert distance(result, eager) < 2 * FUSED_TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [({"block_size": (64, 64)}, {}), ({"scale_format": "pow2"}, {}), ({}, {"batch_invariant": True})],
)
def test_a_layer_that_the_chain_does_not_take_stays_apart(chain_kernel, recipe, settings):
    with fp8blk.config(**settings):
        found, _ = rewrite_and_run(DenseLayer(**recipe), activations(5, 128), activations(5, K))
    assert found == APART


def test_two_dense_layers_compile_once_for_every_m(device, chain_kernel):
    layers = [DenseLayer().to(device) for _ in range(2)]

    def model(x, residual):
        for layer in layers:
            x, residual = layer(x[:, :128].cos(), residual)
        return x

    calls = [(activations(m, 128, device=device), activations(m, K, device=device)) for m in (3, 16, 100)]
    graphs, results = compile_and_run(model, *calls, dynamic=True)
    assert graphs == [{"_layer_chain": 2}]
    for arguments, result in zip(calls, results, strict=True):
        assert distance(result, model(*arguments)) < 3 * FUSED_TOLERANCE
