import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

import fp8blk
from support.example_calls import OPS, WEIGHT_TOOLS, as_tuple, example_call, map_tensors, raw
from support.operands import FP8, random_operand
from support.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Block(torch.nn.Module):
    """Every op whose M can vary, with nothing between them for Inductor to round differently."""

    def __init__(self, device):
        super().__init__()

        def weight(name, *shape, scale_dtype=torch.float32):
            operand = random_operand(*shape, device=device, block_size=(128, 128), scale_dtype=scale_dtype)
            self.register_buffer(name, operand.codes)
            self.register_buffer(f"{name}_scales", operand.scales)

        weight("up", 384, 256)
        weight("down", 256, 192, scale_dtype=torch.float8_e8m0fnu)
        weight("w13", 3, 512, 256)
        weight("w2", 3, 256, 256)
        self.norm = torch.nn.Parameter(torch.ones(256, device=device))
        self.bias = torch.nn.Parameter(torch.randn(256, device=device))

    def forward(self, x, ids, weights, offsets):
        a, a_scales, h = fp8blk.rms_norm_quantize(x, self.norm, x)
        gate_up = fp8blk.gemm(a, a_scales, self.up, self.up_scales)
        b, b_scales = fp8blk.silu_mul_quantize(gate_up, scale_format="ue8m0")
        y = fp8blk.gemm(b, b_scales, self.down, self.down_scales, self.bias)
        c, c_scales = fp8blk.quantize(y, scale_format="pow2")
        c_scales = fp8blk.tma_layout(fp8blk.unpack_ue8m0(fp8blk.pack_ue8m0(c_scales), 2))
        return (
            fp8blk.linear(fp8blk.dequantize(c, c_scales), self.up, self.up_scales),
            fp8blk.grouped_gemm(c, c_scales, self.w2, self.w2_scales, offsets),
            fp8blk.moe(h, self.w13, self.w13_scales, self.w2, self.w2_scales, ids, weights),
        )


def block_inputs(m, device):
    call = example_call("moe", device, m)
    offsets = torch.tensor([m // 3, m // 2, m], dtype=torch.int32, device=device)
    return call["x"], call["topk_ids"], call["topk_weights"], offsets


def assert_same_results(got, expected):
    for got_one, expected_one in zip(as_tuple(got), as_tuple(expected), strict=True):
        assert got_one.stride() == expected_one.stride()
        assert_same_bits(got_one, expected_one)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compilation_for_every_m(device, backend):
    block, counter = Block(device), CompileCounterWithBackend(backend)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    with torch.no_grad():
        for m in (8, 5, 7, 33, 300):
            inputs = block_inputs(m, device)
            assert_same_results(compiled(*inputs), block(*inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("op", OPS)
def test_each_op_keeps_m_symbolic(op):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(getattr(fp8blk, op), fullgraph=True, dynamic=True, backend=counter)
    for m in (8, 5, 7, 33):
        call = example_call(op, "cpu", m)
        # Strides that are no function of the sizes would have guards of their own.
        call = map_tensors(torch.Tensor.contiguous, call) | ({"expected_m": m} if op == "masked_gemm" else {})
        assert_same_results(compiled(**call), getattr(fp8blk, op)(**call))
    assert counter.frame_count == 1


def test_unbacked_m():
    w = random_operand(192, 256, device="cpu", block_size=(128, 128))

    def positive_rows(x):
        return fp8blk.gemm(*fp8blk.quantize(x[x[:, 0] > 0]), w.codes, w.scales)

    x = torch.randn(20, 256)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_results(
            torch.compile(positive_rows, fullgraph=True, backend="aot_eager")(x), positive_rows(x)
        )


@pytest.mark.slow
def test_reduce_overhead_follows_config(device):
    w = random_operand(576, 7168, device=device, block_size=(128, 128))

    def layer(x):
        return fp8blk.linear(x, w.codes, w.scales), fp8blk.gemm(*fp8blk.quantize(x), w.codes, w.scales)

    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for batch_invariant in (False, True, False):
        with fp8blk.config(batch_invariant=batch_invariant):
            for _ in range(3):  # warm up, record, replay
                x = torch.randn(8, 7168, device=device).bfloat16()
                assert_same_results(compiled(x), layer(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] or device == "cpu"


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    block, m = Block(device), torch.export.Dim("m", max=10000)
    shapes = ({0: m}, {0: m}, {0: m}, None)
    program = torch.export.export(block, block_inputs(8, device), dynamic_shapes=shapes, strict=strict)
    assert raw("gemm") in [node.target for node in program.graph.nodes]
    for rows in (5, 33):
        inputs = block_inputs(rows, device)
        assert_same_results(program.module()(*inputs), block(*inputs))


def test_exported_program_survives_saving():
    class Layer(torch.nn.Module):
        def forward(self, x, w, w_scales):
            return fp8blk.gemm(*fp8blk.quantize(x), w, w_scales), fp8blk.linear(x, w, w_scales)

    call, file = example_call("linear", "cpu"), io.BytesIO()
    inputs = call["x"], call["w"], call["w_scales"]
    torch.export.save(torch.export.export(Layer(), inputs), file)
    file.seek(0)
    assert_same_results(torch.export.load(file).module()(*inputs), Layer()(*inputs))


@pytest.mark.parametrize(
    ("device", "op"),
    [
        *(("cpu", op) for op in OPS),
        *(pytest.param("cuda", op, marks=pytest.mark.gpu) for op in OPS if op not in WEIGHT_TOOLS),
    ],
)
def test_opcheck(device, op):
    call = example_call(op, device)
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if all(value.dtype != FP8 for value in call.values() if torch.is_tensor(value)):
        tests.append("test_schema")  # it cannot compare FP8 inputs
    # FP8 results can only be compared without tolerance.
    results = torch.library.opcheck(raw(op), (), call, test_utils=tests, rtol=0, atol=0)
    assert results == dict.fromkeys(tests, "SUCCESS")


def assert_fake_matches(op, call):
    with FakeTensorMode() as mode:
        fakes = raw(op)(**map_tensors(mode.from_tensor, call))
    for fake, real in zip(as_tuple(fakes), as_tuple(raw(op)(**call)), strict=True):
        assert (fake.shape, fake.stride(), fake.dtype) == (real.shape, real.stride(), real.dtype)
        assert (fake.device, fake.storage_offset()) == (real.device, real.storage_offset())


@pytest.mark.parametrize("m", [0, 1, 5, 8])
@pytest.mark.parametrize("op", OPS)
def test_fakes_have_the_real_strides(device, op, m):
    call = example_call(op, device, m)
    assert_fake_matches(op, call)
    assert_fake_matches(op, map_tensors(lambda t: t.mT.contiguous().mT if t.dim() > 1 else t, call))


@pytest.mark.parametrize("scale_layout", ["tma", "column", "row"])
@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_fake_scales_have_the_real_strides(device, scale_format, scale_layout):
    keywords = {"scale_format": scale_format, "scale_layout": scale_layout}
    for shape in [(1280,), (1, 128), (5, 1280), (2, 1, 7, 1280), (2, 0, 256), (0, 2, 3, 256), (2, 3, 0)]:
        x = torch.ones(shape, device=device)
        assert_fake_matches("quantize", {"x": x, **keywords})
        assert_fake_matches("silu_mul_quantize", {"x": x, **keywords})
        assert_fake_matches("rms_norm_quantize", {"x": x, "weight": x.new_ones(shape[-1]), **keywords})
        if len(shape) in (2, 3):
            assert_fake_matches("quantize_weight", {"w": x, "scale_format": scale_format})


def test_bad_call_is_explained_while_compiling():
    call = example_call("gemm", "cpu") | {"a_scales": torch.ones(5, 3)}
    with pytest.raises(
        RuntimeError, match=r"a_scales has shape \(5, 3\), expected \(5, 2\) for a \(5, 256\)"
    ):
        torch.compile(fp8blk.gemm, fullgraph=True, dynamic=True, backend="eager")(**call)
