"""Bad calls. The CUDA library tests its own copy of each condition, and these tests keep the two in step."""

import math
import re

import pytest
import torch

import fp8blk
from support.bad_calls import message_of, message_on, other_tensors, t
from support.example_calls import KERNEL_OPS, OPS, example_call, raw
from support.operands import FP8

F32, I32, U8 = torch.float32, torch.int32, torch.uint8


STACK = {"x": t(5, 3, 256), "w": t(3, 192, 256, dtype=FP8), "w_scales": t(3, 2, 2), "bias": None}
MXFP4 = {"w": t(192, 128, dtype=U8), "w_scales": t(192, 8, dtype=U8), "block_size": [1, 32]}

# One row for each sentence: the op, what differs from example_call's arguments, and how the message begins.
BAD_CALLS = [
    ("quantize", {"x": t(5, 256, dtype=FP8)}, "x has dtype torch.float8_e4m3fn, expected torch.bfloat16, "),
    ("quantize", {"x": t()}, "x has shape (), expected dimensions [..., K]"),
    ("quantize", {"group_size": 0}, "group_size is 0, expected a positive size or -1"),
    ("quantize", {"scale_format": "e8m0"}, "scale_format is 'e8m0', expected 'fp32', 'pow2' or 'ue8m0'"),
    ("quantize", {"scale_layout": "TMA"}, "scale_layout is 'TMA', expected 'tma', 'column' or 'row'"),
    ("quantize", {"eps": -1.0}, "eps is -1.0, expected a finite float32 >= 0"),
    (
        "dequantize",
        {"scales": t(5, 3)},
        "scales has shape (5, 3), expected (5, 2) for q (5, 256) with group_size 128",
    ),
    ("dequantize", {"dtype": torch.float64}, "dtype is torch.float64, expected torch.bfloat16, "),
    (
        "gemm_silu_mul_quantize",
        {"w": t(383, 256, dtype=FP8), "bias": None},
        "w has shape (383, 256), expected an even number",
    ),
    ("gemm_silu_mul_quantize", {"product_dtype": I32}, "product_dtype is"),
    ("gemm_silu_mul_quantize", {"scale_layout": "rows"}, "scale_layout is"),
    ("silu_mul_quantize", {"x": t(3, 5, 7)}, "x has shape (3, 5, 7), expected an even last dimension"),
    ("silu_mul_quantize", {"x": t(3, 8)}, "x has shape (3, 8), expected dimensions [E, M, 2I]"),
    ("silu_mul_quantize", {"masked_m": t(2, dtype=I32)}, "masked_m has shape (2,), expected (3,) for x"),
    ("rms_norm_quantize", {"weight": t(128)}, "weight has shape (128,), expected (256,) for x (5, 256)"),
    (
        "rms_norm_quantize",
        {"residual": t(5, 256)},
        "residual has dtype torch.float32, expected torch.bfloat16;",
    ),
    ("rms_norm_quantize", {"norm_eps": math.nan}, "norm_eps is nan, expected a finite"),
    ("quantize_weight", {"w": t(8)}, "w has shape (8,), expected dimensions [N, K] or [E, N, K]"),
    (
        "quantize_weight",
        {"block_size": [128]},
        "block_size is (128,), expected (bn, bk), each positive or -1",
    ),
    ("dequantize_weight", {"scales": t(2, 1, dtype=I32)}, "scales has shape (2, 1), expected (192, 1) for q"),
    ("pack_ue8m0", {"scales": t(5, 2, dtype=I32)}, "scales has dtype torch.int32, expected torch.float32, "),
    ("unpack_ue8m0", {"groups": -1}, "groups is -1, expected a count >= 0"),
    ("unpack_ue8m0", {"groups": 9}, "packed has shape (5, 2), expected (5, 3) for groups 9"),
    ("tma_layout", {"scales": t(5, 2, dtype=torch.int64)}, "scales has dtype torch.int64, expected"),
    ("gemm", {"a": t(5, 256)}, "a has dtype torch.float32, expected torch.float8_e4m3fn; make codes"),
    ("gemm", {"a": t(1, 5, 256, dtype=FP8)}, "a has shape (1, 5, 256), expected dimensions [M, K]"),
    ("gemm", {"w": t(256, 192, dtype=FP8)}, "w has shape (256, 192), expected (256, 256) for a (5, 256)"),
    (
        "gemm",
        {"w": t(576, 256, dtype=FP8), "w_scales": t(4, 2)},
        "w_scales has shape (4, 2), expected (5, 2) for w (576, 256) with block_size (128, 128); ",
    ),
    (
        "gemm",
        {"a_scales": t(2, 5)},
        "a_scales has shape (2, 5), expected (5, 2) for a (5, 256) with block_size",
    ),
    ("gemm", {"a_scales": t(5, 2, dtype=I32)}, "a_scales has shape (5, 2), expected (5, 1) for a"),
    ("gemm", {"bias": t(1, 192)}, "bias has shape (1, 192), expected (192,) for w (192, 256)"),
    ("gemm", {"out_dtype": FP8}, "out_dtype is torch.float8_e4m3fn, expected torch.bfloat16, "),
    ("gemm", {"options": 8}, "options is 8, expected -1 or a word made by fp8blk.config"),
    ("bmm", {"a": t(5, 256, dtype=FP8)}, "a has shape (5, 256), expected dimensions [T, G, K]"),
    (
        "bmm",
        {"a": t(3, 5, 256, dtype=FP8), "a_scales": t(3, 5, 2)},
        "a has shape (3, 5, 256), expected (3, 3, 256) for w (3, 192, 256); pass it as [T, G, K]",
    ),
    ("bmm", {"bias": t(192)}, "bias has shape (192,), expected (576,) for w (3, 192, 256)"),
    ("bmm", {"bias": t(192, 3)}, "bias has shape (192, 3), expected (3, 192) for w (3, 192, 256)"),
    ("linear", {"w": t(256, dtype=FP8)}, "w has shape (256,), expected dimensions [N, K] or [G, N, K]"),
    ("linear", STACK | {"x": t(3, 256)}, "x has shape (3, 256), expected dimensions [T, G, K]"),
    ("linear", STACK | {"x": t(2, 5, 3, 256)}, "x has shape (2, 5, 3, 256), expected dimensions [T, G, K]"),
    ("linear", STACK | {"x": t(5, 1, 256)}, "x has shape (5, 1, 256), expected (5, 3, 256) for w"),
    ("linear", STACK | {"bias": t(192)}, "bias has shape (192,), expected (576,) for w (3, 192, 256)"),
    ("linear", STACK | {"bias": t(1, 576)}, "bias has shape (1, 576), expected (3, 192) for w"),
    ("linear", STACK | {"w_scales": t(2, 2)}, "w_scales has shape (2, 2), expected (3, 2, 2) for w"),
    ("linear", {"input_scale": t(5)}, "input_scale has shape (5,), expected one element"),
    ("linear", {"scale_format": "pow2"}, "scale_format is 'pow2', expected 'fp32' with input_scale"),
    ("linear", {"scale_format": "", "input_scale": None}, "scale_format is '', expected 'fp32', 'pow2' or"),
    (
        "grouped_gemm",
        {"offsets": t(3, dtype=torch.int64)},
        "offsets has dtype torch.int64, expected torch.int32",
    ),
    (
        "grouped_gemm",
        {"offsets": t(4, dtype=I32)},
        "offsets has shape (4,), expected (3,) for w (3, 192, 256)",
    ),
    (
        "masked_gemm",
        {"a": t(2, 5, 256, dtype=FP8), "a_scales": t(2, 5, 2)},
        "a has shape (2, 5, 256), expected (3, 5, 256) for w (3, 192, 256)",
    ),
    ("masked_gemm", {"expected_m": -1}, "expected_m is -1, expected None or a count >= 0"),
    (
        "moe",
        {"w13": t(3, 383, 256, dtype=FP8)},
        "w13 has shape (3, 383, 256), expected an even number of rows",
    ),
    ("moe", {"w2": t(3, 192, 256, dtype=FP8)}, "w2 has shape (3, 192, 256), expected (3, 256, 192) for w13"),
    (
        "moe",
        {"topk_ids": t(4, 2, dtype=I32), "topk_weights": t(4, 2)},
        "topk_ids has shape (4, 2), expected (5, 2) for x (5, 256)",
    ),
    ("moe", {"topk_weights": t(5, 3)}, "topk_weights has shape (5, 3), expected (5, 2) for topk_ids (5, 2)"),
    ("moe", {"activation": "relu"}, "activation is 'relu', expected 'silu', 'gelu', 'gelu_tanh' or 'relu2'"),
    ("moe", {"w13_bias": t(3, 192)}, "w13_bias has shape (3, 192), expected (3, 384) for w13"),
    ("moe", {"w2_bias": t(3, 256, dtype=I32)}, "w2_bias has dtype torch.int32, expected torch.bfloat16, "),
    ("moe", {"expert_map": t(3)}, "expert_map has dtype torch.float32, expected torch.int32"),
    ("moe", {"swiglu_limit": 0.0}, "swiglu_limit is 0.0, expected a value > 0"),
    ("moe", {"swiglu_alpha": math.inf}, "swiglu_alpha is inf, expected a finite float32"),
    ("moe", {"activation": "gelu", "swiglu_beta": 1.0}, "activation is 'gelu', expected 'silu' with"),
    ("route", {"top_k": 4}, "top_k is 4, expected 0 to 3, the experts that a token can choose from"),
    ("route", {"scoring": "tanh"}, "scoring is 'tanh', expected 'softmax', 'sigmoid' or 'sqrtsoftplus'"),
    ("route", {"groups": 2, "top_groups": 1}, "groups is 2, expected a divisor of the 3 experts"),
    ("route", {"groups": 3}, "top_groups is None, expected 1 to 3 with groups 3"),
    ("route", {"top_groups": 1}, "top_groups is 1, expected None without groups"),
    ("routed_moe", {"router": t(256, 3)}, "router has shape (256, 3), expected (256, 256) for x (5, 256)"),
    ("routed_moe", {"expert_map": t(4, dtype=I32)}, "expert_map has shape (4,), expected (3,) for router"),
    (
        "linear",
        MXFP4 | {"block_size": [128, 128]},
        "block_size is (128, 128), expected (1, 32) for w of dtype torch.uint8, which means MXFP4",
    ),
    (
        "linear",
        MXFP4 | {"w": t(192, 256, dtype=U8)},
        "w has shape (192, 256), expected (192, 128) for x (5, 256); torch.uint8 means MXFP4, which has 2",
    ),
    ("linear", MXFP4 | {"x": t(5, 255)}, "w has shape (192, 128), expected rows of 255 codes"),
    ("linear", MXFP4 | {"w_scales": t(192, 4, dtype=U8)}, "w_scales has shape (192, 4), expected (192, 8)"),
    ("gemm", MXFP4 | {"a_scales": t(5, 4)}, "a_scales has shape (5, 4), expected (5, 8) for a (5, 256)"),
    ("gemm", MXFP4 | {"a_scales": t(5, 1, dtype=I32)}, "a_scales has shape (5, 1), expected (5, 2) for a"),
    (
        "moe",
        {"w2": t(3, 256, 96, dtype=U8)},
        "w2 has dtype torch.uint8, expected torch.float8_e4m3fn; w13 is FP8, and both weights must have one",
    ),
    (
        "shard_weight",
        {"q": t(4, 48, dtype=U8), "scales": t(4, 3, dtype=U8), "dim": 1, "block_size": [1, 32]},
        "world_size is 2, expected one that cuts K = 96 into whole blocks of 32",
    ),
    ("requantize_weight", {"to": [0, 32]}, "to is (0, 32), expected (bn, bk), each positive or -1"),
    ("requantize_weight_ue8m0", {"block_size": [1, 32]}, "scales has shape (2, 2), expected (192, 8) for q"),
    ("shard_weight", {"dim": 2}, "dim is 2, expected -2 to 1 for q (192, 256)"),
    ("shard_weight", {"world_size": 0}, "world_size is 0, expected a count >= 1"),
    ("shard_weight", {"rank": 2}, "rank is 2, expected 0 to 1 for world_size 2"),
    (
        "shard_weight",
        {"world_size": 5},
        "world_size is 5, expected a divisor of 192, which is dim 0 of q (192, 256); shards are equal, "
        "so use a world_size of 1, 2, 3, 4, 6, 8, 12 or 16, or pad that dimension to 195",
    ),
    ("to_fnuz", {"q": t(4, dtype=torch.float8_e4m3fnuz)}, "q has dtype torch.float8_e4m3fnuz, expected"),
    ("dequantize_mxfp4", {"blocks": t(5, 3, 16)}, "blocks has dtype torch.float32, expected torch.uint8"),
    ("dequantize_mxfp4", {"blocks": t(5, 48, dtype=U8)}, "blocks has shape (5, 48), expected [..., G, 16]"),
    ("dequantize_mxfp4", {"scales": t(5, 6)}, "scales has shape (5, 6), expected (5, 3) for blocks"),
    ("swizzle_scales", {"scales": t(6)}, "scales has shape (6,), expected dimensions [..., M, G]"),
    ("unswizzle_scales", {"rows": -1}, "rows is -1, expected a count >= 0"),
    ("unswizzle_scales", {"rows": 129}, "swizzled has shape (1024,), expected (2048,) for rows 129 with"),
]

OTHER_VALUES = {
    "group_size": [0, -2, 64],
    "block_size": [
        [],
        [128],
        [128, 128, 128],
        [0, 128],
        [128, 0],
        [-2, 128],
        [128, -2],
        [64, 128],
        [128, 64],
    ],
    "scale_format": ["", "FP32", "fp32 ", "ue8m0"],
    "scale_layout": ["", "col", "row"],
    "eps": [-1e-30, math.nan, math.inf, 1e39, 0.0],
    "norm_eps": [-1e-30, math.nan, math.inf, 1e39, 0.0],
    "dtype": [torch.float64, FP8, I32],
    "out_dtype": [torch.float64, FP8, I32],
    "groups": [-1, 0, 4, 5, 8, 9],
    "rows": [-1, 0, 128, 129],
    "to": [[], [128], [0, 128], [128, -2], [-1, -1]],
    "dim": [-3, -2, -1, 1, 2],
    "rank": [-1, 0, 2],
    "world_size": [-1, 0, 1, 3, 5],
    "expected_m": [-1, 0],
    "activation": ["", "relu", "relu2"],
    "swiglu_limit": [-1.0, 0.0, math.nan, math.inf],
    "swiglu_alpha": [math.nan, 1e39, 0.0],
    "swiglu_beta": [math.nan, -math.inf, 1.0],
    "scoring": ["", "Softmax", "sigmoid"],
    "top_k": [-1, 0, 3, 4],
    "top_groups": [0, 1],
    "options": [-2, 7, 8, 15, 1 << 5, 1 << 7, 1 << 24, 0x111],
}


def changed_calls(op):
    """Calls that differ from a good one in a single argument. Most are bad, and some are still good."""
    call = example_call(op, "cpu")
    for argument in raw(op)._schema.arguments:
        good = call.get(argument.name)
        for value in other_tensors(good) if torch.is_tensor(good) else OTHER_VALUES.get(argument.name, []):
            label = f"{tuple(value.shape)} {value.dtype}" if torch.is_tensor(value) else repr(value)
            yield f"{argument.name}={label}", call | {argument.name: value}


def assert_plain(op, message):
    names = "|".join(argument.name for argument in raw(op)._schema.arguments)
    assert re.fullmatch(rf"fp8blk\.{op}: ({names})(\[.*\])? (is|has) .+, expected .+; \S.+", message), message


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize("where", ["cpu", CUDA, "fake", "symbolic"])
@pytest.mark.parametrize(
    ("op", "changes", "start"), BAD_CALLS, ids=[f"{op}-{start[:24]}" for op, _, start in BAD_CALLS]
)
def test_message(op, changes, start, where):
    call = example_call(op, "cpu") | changes
    message = message_on(where, op, call)
    assert message.startswith(f"fp8blk.{op}: {start}")
    assert message == message_on("cpu", op, call)
    assert_plain(op, message)


@pytest.mark.parametrize("where", [CUDA, "fake"])
@pytest.mark.parametrize("op", OPS)
def test_same_calls_are_refused_everywhere(op, where):
    expected, got = {}, {}
    for label, call in changed_calls(op):
        message = message_on("cpu", op, call)
        if message:
            assert_plain(op, message)
        if not re.match(r"\S+ \w+\[", message):  # one that names an element needs values, which fakes lack
            expected[label], got[label] = message, message_on(where, op, call)
    assert any(expected.values())
    assert {label: got[label] for label in got if got[label] != expected[label]} == {}


@pytest.mark.parametrize(
    "op", [op for op in OPS if sum(map(torch.is_tensor, example_call(op, "cpu").values())) > 1]
)
def test_mixed_devices(device, op):
    call = example_call(op, device)
    first, *others = (name for name, value in call.items() if torch.is_tensor(value))
    here, elsewhere = call[first].device, "meta" if device == "cpu" else "cpu"
    for name in others:
        assert message_of(op, call | {name: call[name].to(elsewhere)}) == (
            f"fp8blk.{op}: {name} is on device {elsewhere}, expected {here}, where {first} is; "
            f"move it with {name}.to({first}.device)"
        )
    assert f"expected {elsewhere}, where {first} is" in message_of(
        op, call | {first: call[first].to(elsewhere)}
    )


def test_refusal_ops_give_the_words_without_raising():
    for op, changes, _ in BAD_CALLS:
        if op in KERNEL_OPS:
            good, refusal = example_call(op, "cpu"), raw(f"_refusal_{op}")
            assert refusal(**good) == ""
            assert refusal(**good | changes) == message_of(op, good | changes)


def test_process_goes_on_after_an_error(device):
    call = example_call("gemm", device)
    before = fp8blk.gemm(**call)
    with pytest.raises(RuntimeError, match="w_scales has shape"):
        fp8blk.gemm(**call, block_size=(64, 128))
    assert torch.equal(fp8blk.gemm(**call), before)
