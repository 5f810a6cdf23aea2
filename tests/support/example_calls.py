"""One good call of each op, with every optional tensor given. `routed_moe` has those of `moe`."""

import torch

from support.operands import random_operand, random_pair, stored_as

_MAIN_OPS = (
    "quantize",
    "dequantize",
    "silu_mul_quantize",
    "rms_norm_quantize",
    "quantize_weight",
    "dequantize_weight",
    "pack_ue8m0",
    "unpack_ue8m0",
    "tma_layout",
    "route",
    "routed_moe",
    "gemm_silu_mul_quantize",
    "gemm",
    "bmm",
    "linear",
    "grouped_gemm",
    "masked_gemm",
    "moe",
)
PRODUCTS = _MAIN_OPS[-6:]
WEIGHT_TOOLS = (
    "requantize_weight",
    "requantize_weight_ue8m0",
    "shard_weight",
    "to_fnuz",
    "dequantize_mxfp4",
    "pack_weight_scales",
    "unpack_weight_scales",
    "swizzle_scales",
    "unswizzle_scales",
)
OPS = _MAIN_OPS + WEIGHT_TOOLS
# The others are plain PyTorch on every device.
KERNEL_OPS = tuple(op for op in _MAIN_OPS if op != "tma_layout")
E, N, K = 3, 192, 256


def example_call(op, device, m=5):
    """Arguments by name. Every row is live, so that all of the result is specified."""

    def floats(*shape):
        return torch.randn(shape, device=device).bfloat16()

    def counts(*entries):
        return torch.tensor(entries, dtype=torch.int32, device=device)

    def weight(name, *shape, scales_name=None):
        codes, scales, _ = random_operand(*shape, device=device, block_size=(128, 128))
        return {name: codes, scales_name or f"{name}_scales": scales}

    def pair(a_shape, w_shape):
        a, w = random_pair(a_shape, w_shape, device)
        return {"a": a.codes, "a_scales": a.scales, "w": w.codes, "w_scales": w.scales}

    def choice_of_experts():
        return {"top_k": 2, "bias": floats(E), "is_padding": torch.arange(m, device=device) == 1}

    match op:
        case "quantize":
            return {"x": floats(m, K)}
        case "dequantize":
            q, scales, _ = random_operand(m, K, device=device, block_size=(1, 128))
            return {"q": q, "scales": scales}
        case "silu_mul_quantize":
            return {"x": floats(E, m, 2 * K), "masked_m": counts(m, m, m)}
        case "rms_norm_quantize":
            return {"x": floats(m, K), "weight": floats(K), "residual": floats(m, K)}
        case "quantize_weight":
            return {"w": floats(N, K)}
        case "dequantize_weight" | "requantize_weight_ue8m0" | "to_fnuz" | "unpack_weight_scales":
            return weight("q", N, K, scales_name="scales")
        case "requantize_weight":
            return weight("q", N, K, scales_name="scales") | {"block_size": (128, 128), "to": (1, -1)}
        case "shard_weight":
            return weight("q", N, K, scales_name="scales") | {"dim": 0, "rank": 1, "world_size": 2}
        case "pack_weight_scales":
            return weight("q", N, K, scales_name="scales") | {"scales": torch.ones(2, 2, device=device)}
        case "dequantize_mxfp4":
            blocks = torch.randint(256, (m, 3, 16), dtype=torch.uint8, device=device)
            return {"blocks": blocks, "scales": torch.randint_like(blocks[..., 0], 120, 130)}
        case "unswizzle_scales":
            return {"swizzled": floats(-(-m // 128) * 1024), "rows": m, "groups": 6}
        case "pack_ue8m0" | "tma_layout" | "swizzle_scales":
            return {"scales": torch.full((m, 6), 0.5, device=device)}
        case "unpack_ue8m0":
            return {"packed": stored_as(torch.full((m, 6), 0.5, device=device), torch.int32), "groups": 6}
        case "gemm":
            return pair((m, K), (N, K)) | {"bias": floats(N)}
        case "gemm_silu_mul_quantize":
            return pair((m, K), (2 * N, K)) | {"bias": floats(2 * N)}
        case "bmm":
            return pair((m, E, K), (E, N, K)) | {"bias": floats(E, N)}
        case "linear":
            scale = torch.tensor([0.01], device=device)
            return {"x": floats(m, K), **weight("w", N, K), "bias": floats(N), "input_scale": scale}
        case "grouped_gemm":
            return pair((m, K), (E, N, K)) | {"offsets": counts(m // 2, m // 2, m)}
        case "masked_gemm":
            return pair((E, m, K), (E, N, K)) | {"masked_m": counts(m, m, m)}
        case "moe":
            routing = {"topk_ids": torch.randint(E, (m, 2), device=device), "topk_weights": floats(m, 2)}
            return {"x": floats(m, K), **weight("w13", E, 2 * N, K), **weight("w2", E, K, N), **routing}
        case "route":
            return {"logits": floats(m, E), **choice_of_experts()}
        case "routed_moe":
            experts = weight("w13", E, 2 * N, K) | weight("w2", E, K, N)
            biases = {"w13_bias": floats(E, 2 * N), "w2_bias": floats(E, K), "expert_map": counts(2, -1, 0)}
            router = {"router": floats(E, K) / 16, "router_bias": floats(E)}
            return {"x": floats(m, K), **router, **experts, **choice_of_experts(), **biases}


def raw(op):
    return getattr(torch.ops.fp8blk, op).default


def as_tuple(results):
    """The tensors among a call's results."""
    return tuple(filter(torch.is_tensor, results)) if isinstance(results, (tuple, list)) else (results,)


def map_tensors(function, call):
    return {name: function(v) if isinstance(v, torch.Tensor) else v for name, v in call.items()}
