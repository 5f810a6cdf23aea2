"""Small calls that between them launch every kernel."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

import fp8blk
from support import layer_chain, training_kernels
from support.example_calls import KERNEL_OPS, example_call, map_tensors, raw
from support.moe_layer import Layer
from support.mxfp4_weights import BLOCK, random_mxfp4
from support.operands import FLOATS, random_operand, random_pair, restrided
from support.planned_cases import Case, can_be_specialized, cases_by_path, specialized_cases_by_path


class KernelCall(NamedTuple):
    name: str
    op: str
    arguments: Callable[[], dict]  # new values each time; all of the result is specified
    settings: dict = {}

    def run(self, **arguments):
        with fp8blk.config(**{"backend": "native"} | self.settings):
            return (_PRIVATE_OPS.get(self.op) or getattr(fp8blk, self.op))(**arguments)


def _padded_gemm(a, w, **others):
    """The grouped product behind the DeepGEMM drop-in."""
    n = w.shape[1]
    out = torch.empty_strided((len(a), n), (n, 1), dtype=torch.bfloat16, device=a.device)
    raw("_padded_gemm_into")(out=out, a=a, w=w, zero_padding=True, expected_m=None, **others)
    return out


def _rotate_and_cache(q, k, cache, **others):
    """It works in place, so on copies, which are allocated as the ops allocate their results."""
    q, k, cache = (
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).copy_(t)
        for t in (q, k, cache)
    )
    raw("_rotate_and_cache")(q=q, k=k, cache=cache, interleaved=False, norm_eps=1e-6, **others)
    return q, k, cache


_PRIVATE_OPS = {
    "training": training_kernels.run,
    "padded": _padded_gemm,
    "rotate": _rotate_and_cache,
    "layer_chain": raw("_layer_chain"),
    "rms_norm": raw("_rms_norm"),
}


def _attention_inputs(device, dtype, tokens):
    shapes = {"q": (tokens, 3, 64), "k": (tokens, 1, 64), "v": (tokens, 1, 64), "cos_sin": (9, 32)}
    shapes |= {"cache": (2, 1, 4, 128), "q_weight": (64,), "k_weight": (64,)}
    call = {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}
    slots = torch.tensor([7, -1, 0, 3], device=device)
    return call | {"positions": torch.arange(4, 4 + tokens, device=device), "slots": slots}


def _norm_inputs(device, columns):
    x, residual = (torch.randn(5, columns, dtype=torch.bfloat16, device=device) for _ in range(2))
    return {"x": x, "weight": x[0] + 1, "residual": residual, "norm_eps": 1e-6}


def _gate_and_up(device, dtype):
    return {"x": torch.randn(5, 2 * 272, device=device).to(dtype), "scale_format": "ue8m0"}


def _padded_call(device, entries, alignment):
    call = example_call("grouped_gemm", device, 96)
    del call["offsets"]
    return call | {"layout": torch.tensor(entries, dtype=torch.int32, device=device), "alignment": alignment}


def _example(device, op, m, dtype=torch.bfloat16, striding=None, **changes):
    def convert(tensor):
        tensor = tensor.to(dtype) if tensor.dtype == torch.bfloat16 else tensor
        return restrided(tensor, striding) if striding else tensor

    call = map_tensors(convert, example_call(op, device, m))
    for name, change in changes.items():
        call[name] = call[name].to(change) if isinstance(change, torch.dtype) else change
    return call


def _product(device, case, scale_dtype=torch.float32, x_dtype=torch.bfloat16, with_bias=True):
    a, w = random_pair((case.m, case.k), (case.n, case.k), device, case.block_size, (scale_dtype,) * 2)
    tokens = {"a": a.codes, "a_scales": a.scales} if case.op == "gemm" else {"x": a.values.to(x_dtype)}
    if case.op == "linear" and scale_dtype == torch.int32:
        tokens["scale_format"] = "ue8m0"
    bias = torch.randn(case.n, device=device) if with_bias else None
    return tokens | {"w": w.codes, "w_scales": w.scales, "bias": bias, "block_size": case.block_size}


def _call_like_example(device, op, m=5, **changes):
    return KernelCall(f"{op} M {m} {changes}", op, functools.partial(_example, device, op, m, **changes))


def _experts(device, tokens, hidden=256, dtype=torch.bfloat16, block_size=(128, 128), biased=False):
    layer = Layer(device, tokens, hidden=hidden, inner=384, dtype=dtype, block_size=block_size)
    names = ("x", "w13", "w13_scales", "w2", "w2_scales", "topk_ids", "topk_weights")
    keywords = {"block_size": block_size} | (layer.biases() if biased else {})
    return dict(zip(names, layer.arguments(), strict=True)) | keywords


def _routed_experts(device, tokens, dtype):
    call = _experts(device, tokens, dtype=dtype)
    del call["topk_ids"], call["topk_weights"]
    expert_map = torch.randint(-1, 6, (300,), dtype=torch.int32, device=device)
    return call | {
        "router": torch.randn(300, 256, device=device).to(dtype),
        "top_k": 3,
        "expert_map": expert_map,
    }


def _routed_to_nearly_all(device, experts):
    x, *weights, _, _ = Layer(device, 100, experts, inner=128).arguments()
    call = dict(zip(("x", "w13", "w13_scales", "w2", "w2_scales"), (x, *weights), strict=True))
    return call | {"router": torch.randn(experts, 256, device=device).bfloat16(), "top_k": 8}


def _logits(device, experts):
    return {"logits": torch.randn(5, experts, device=device), "top_k": 4}


def _expert_calls(device):
    def call(op, arguments, *sizes, **keywords):
        return KernelCall(
            f"{op} {sizes} {keywords}", op, functools.partial(arguments, device, *sizes, **keywords)
        )

    for tokens, block_size in itertools.product((1, 20), [(128, 128), (128, 64), (32, 32), (1, -1)]):
        yield call("moe", _experts, tokens, 272, block_size=block_size, biased=True)
    for dtype in FLOATS:
        yield call("moe", _experts, 5, 203, dtype, (1, -1), biased=True)
        yield call("moe", _experts, 300, 256, dtype, biased=True)
        for changes in [{"group_size": 128, "swiglu_limit": 1.0}, {"group_size": -1}]:
            yield _call_like_example(device, "silu_mul_quantize", dtype=dtype, masked_m=None, **changes)
        yield from (call("routed_moe", _routed_experts, tokens, dtype) for tokens in (1, 20, 40, 300))
    yield call("routed_moe", _routed_experts, 1400, torch.bfloat16)
    yield from (call("routed_moe", _routed_to_nearly_all, experts) for experts in (20, 130))
    yield call("moe", _experts, 20, block_size=(1, 128))
    yield from (call("route", _logits, experts) for experts in (100, 200, 400, 800))


def _large_grid_calls(device):
    for dtype, ids in [(torch.bfloat16, torch.int64), (torch.float16, torch.int32)]:
        yield _call_like_example(device, "quantize", 8200, dtype=dtype)
        yield _call_like_example(device, "silu_mul_quantize", 16400, dtype=dtype, masked_m=None)
        yield _call_like_example(device, "rms_norm_quantize", 600, dtype=dtype, weight=dtype)
        yield _call_like_example(device, "moe", 1030, dtype=dtype, topk_ids=ids)
    yield from (_call_like_example(device, "linear", 8200, dtype=dtype) for dtype in FLOATS)
    yield KernelCall("moe whose first product activates", "moe", functools.partial(_experts, device, 1500))


def _example_calls(device):
    call = functools.partial(_call_like_example, device)
    for op in KERNEL_OPS:
        yield call(op)
        yield call(op, 70, striding="misaligned")
    for dtype, striding in itertools.product(FLOATS, (None, "odd pitch")):
        yield call("quantize", dtype=dtype, striding=striding)
        yield call("linear", dtype=dtype, striding=striding)  # with a static scale
        yield call("silu_mul_quantize", dtype=dtype, striding=striding, masked_m=None)
    for dtype, weight in itertools.product(FLOATS, FLOATS):
        yield call("rms_norm_quantize", dtype=dtype, weight=weight)
    yield from (call("rms_norm_quantize", dtype=dtype, striding="misaligned") for dtype in FLOATS)
    for dtype in FLOATS:
        yield call("moe", dtype=dtype, topk_ids=torch.int32, activation="gelu")
        yield call("moe", dtype=dtype, striding="misaligned")
        yield KernelCall(
            f"training, {dtype}", "training", functools.partial(training_kernels.arguments, device, dtype)
        )
        yield KernelCall(
            f"moe of odd width, {dtype}", "moe", functools.partial(_experts, device, 5, 203, dtype)
        )
    for tokens in (1, 40, 120):
        yield KernelCall(
            f"fused experts, {tokens} tokens", "moe", functools.partial(_experts, device, tokens)
        )
    for dtype in (torch.bfloat16, torch.float16):
        yield KernelCall(
            f"SwiGLU of few rows, {dtype}",
            "silu_mul_quantize",
            functools.partial(_gate_and_up, device, dtype),
        )
        for tokens in (5, 3301):
            arguments = functools.partial(_attention_inputs, device, dtype, tokens)
            yield KernelCall(f"rotate and cache, {tokens} of {dtype}", "rotate", arguments)
        arguments = functools.partial(layer_chain.arguments, device, 3, dtype=dtype)
        yield KernelCall(f"chain, {dtype}", "layer_chain", arguments, {"num_sms": layer_chain.FEW_SMS})
    for columns in (272, 203):
        yield KernelCall(f"norm of {columns}", "rms_norm", functools.partial(_norm_inputs, device, columns))
    for layout in [([-1] * 3 + [0] * 40 + [-1] * 21 + [2] * 31 + [-1], None), ([5, 32, 70], 32)]:
        yield KernelCall(f"padded to {layout[1]}", "padded", functools.partial(_padded_call, device, *layout))
    yield KernelCall(
        "quantize K 0", "quantize", lambda: {"x": torch.empty(3, 0, device=device), "group_size": -1}
    )
    yield KernelCall(
        "gemm K 0", "gemm", functools.partial(_product, device, Case("gemm", 3, 8, 0, (128, 128), None))
    )


def _block_calls(device):
    """Blocks that a CTA holds in one, two or four strips for each thread, and those that it cannot hold."""

    def call(dtype, shape, block_size):
        def arguments():
            return {"w": torch.randn(shape, device=device).to(dtype), "block_size": block_size}

        return KernelCall(f"{shape} {dtype} in blocks of {block_size}", "quantize_weight", arguments)

    for dtype in FLOATS:
        yield from (call(dtype, (2, k), (1, -1)) for k in (256, 6144, 12288, 20000))
        yield from (call(dtype, shape, (-1, -1)) for shape in [(40, 203), (300, 256)])
    yield call(torch.bfloat16, (20, 30), (7, 5))


def _telling(cases):
    """The least work that shows each variant, and each thing that a plan can say besides."""
    seen = set()
    for path, case in sorted(cases.items(), key=lambda item: item[1].m * item[1].n * item[1].k):
        variant, _, manner = path.partition(", ")
        if not {variant, manner} <= seen:
            yield path, case, manner not in seen
            seen |= {variant, manner}


def _specialized_calls(device, cases):
    for path, case, _ in _telling(cases):
        arguments = functools.partial(_product, device, case, with_bias=False)
        yield KernelCall(f"specialized {path}, {case}", case.op, arguments, {"num_sms": case.num_sms})


def _product_calls(device, cases):
    def call(name, case, scale_dtype=torch.float32, x_dtype=torch.bfloat16, **settings):
        arguments = functools.partial(_product, device, case, scale_dtype, x_dtype)
        return KernelCall(f"{name}, {case}", case.op, arguments, {"num_sms": case.num_sms} | settings)

    for block_size in ((128, 128), (1, 128)):
        yield call("CUTLASS", Case("gemm", 70, 200, 400, block_size, None), backend="cutlass")
    yield call("CUTLASS alone", Case("gemm", 70, 72, 400, (128, 128), None), backend="cutlass")
    yield call("CUTLASS in pairs", Case("linear", 70, 200, 400, (128, 128), None), backend="cutlass")

    for path, case, has_new_manner in _telling(cases):
        yield call(path, case, torch.int32 if "sm90 MXFP8" in path else torch.float32)
        if has_new_manner and "quantiz" in path:
            yield call(f"{path}, fp16", case, x_dtype=torch.float16)
    for op in ("gemm", "linear"):
        yield call("MXFP8", Case(op, 1030, 1032, 576, (1, 32), None), torch.int32)
    for dtype in FLOATS:  # rows that are not aligned are upconverted in a pass of their own
        yield call(f"MXFP8 {dtype}", Case("linear", 5, 72, 203, (1, 32), None), torch.int32, dtype)


def _mxfp4_calls(device):
    def weight(name, *shape):
        codes, exponents, _ = random_mxfp4(*shape, device=device)
        exponents[..., 0, -1] -= 20  # its slab takes the slow ways
        return {name: codes, f"{name}_scales": exponents, "block_size": BLOCK}

    def linear(m, n, k, dtype):
        return {"x": torch.randn(m, k, device=device).to(dtype)} | weight("w", n, k)

    def gemm():
        a = random_operand(70, 330, device=device, block_size=BLOCK)
        return {"a": a.codes, "a_scales": a.scales} | weight("w", 77, 330)

    def grouped():
        a = random_operand(1500, 1984, device=device, block_size=(1, 128))
        offsets = torch.tensor([700, 1500], dtype=torch.int32, device=device)
        return {"a": a.codes, "a_scales": a.scales, "offsets": offsets} | weight("w", 2, 256, 1984)

    def moe(tokens, dtype, hidden=1088, inner=192):
        call = _experts(device, tokens, hidden, dtype)
        experts = len(call["w13"])
        call |= weight("w13", experts, 2 * inner, hidden) | weight("w2", experts, hidden, inner)
        call["w2_scales"][1, 0, -1] -= 20  # and those of the kernel for many rows
        return call

    yield KernelCall("MXFP4 groups of many rows", "grouped_gemm", grouped, {"num_sms": 2})
    yield KernelCall("MXFP4 in fine groups", "gemm", gemm)
    for index, (kernel, shape, settings) in enumerate(
        [
            ("decode", (3, 200, 4096), {}),
            *(("decode", (m, 200, 576), {"num_sms": 2}) for m in (13, 30, 60)),
            ("decode", (120, 190, 576), {"num_sms": 1}),
            ("general", (130, 200, 330), {"batch_invariant": True}),
            ("prefill", (250, 250, 1990), {"num_sms": 2}),
            ("FP8", (1000, 520, 2048), {"num_sms": 2}),
        ]
    ):
        arguments = functools.partial(linear, *shape, FLOATS[index % len(FLOATS)])
        yield KernelCall(f"MXFP4 linear, M {shape[0]}, {kernel} kernel", "linear", arguments, settings)
    for tokens, dtype in zip((1, 60, 200), (torch.bfloat16, torch.float16, torch.float16), strict=True):
        yield KernelCall(f"MXFP4 experts, {tokens} tokens", "moe", functools.partial(moe, tokens, dtype))
    for tokens in (150, 450):
        arguments = functools.partial(moe, tokens, torch.bfloat16, 1056, 640)
        yield KernelCall(f"wide MXFP4 experts, {tokens} tokens", "moe", arguments)


def calls(device, planned_for, cases=None):
    """`cases` has one for each path of the GEMM that is wanted; by default all are."""
    general, specialized = (
        cases or {path: own[0] for path, own in by_path(planned_for).items()}
        for by_path in (cases_by_path, specialized_cases_by_path)
    )
    return [
        *_example_calls(device),
        *_expert_calls(device),
        *_block_calls(device),
        *_product_calls(device, general),
        *_specialized_calls(
            device, {path: case for path, case in specialized.items() if can_be_specialized(case)}
        ),
        *_large_grid_calls(device),
        *(_mxfp4_calls(device) if torch.cuda.get_device_capability(planned_for) == (9, 0) else ()),
    ]


def launch(calls):
    for call in calls:
        print(call.name, flush=True)
        call.run(**call.arguments())
        torch.cuda.synchronize()
