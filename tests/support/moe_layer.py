"""A random mixture-of-experts layer, which holds `moe` to the oracle."""

import math

import torch

import fp8blk
from support import oracle
from support.operands import random_operand, restrided


class Layer:
    def __init__(
        self,
        device,
        tokens=9,
        experts=6,
        top_k=3,
        hidden=256,
        inner=128,
        *,
        dtype=torch.bfloat16,
        block_size=(128, 128),
        scale_dtype=torch.float32,
        gated=True,
    ):
        storage = {"device": device, "block_size": block_size, "scale_dtype": scale_dtype}
        self.block_size = block_size
        self.w13 = random_operand(experts, (2 if gated else 1) * inner, hidden, **storage)
        self.w2 = random_operand(experts, hidden, inner, **storage)
        # Gates of about 1, where the activations are curved and differ from each other.
        self.x = (torch.randn(tokens, hidden, device=device) / math.sqrt(max(hidden, 1))).to(dtype)
        self.ids = torch.rand(tokens, experts, device=device).argsort(1)[:, :top_k].contiguous()
        self.weights = torch.rand(tokens, top_k, device=device) + 0.25

    def arguments(self):
        return [self.x, *self.w13[:2], *self.w2[:2], self.ids, self.weights]

    def biases(self, dtype=None):
        shapes = {"w13_bias": self.w13.codes.shape[:2], "w2_bias": self.w2.codes.shape[:2]}
        return {
            name: torch.randn(shape, device=self.x.device).to(dtype or self.x.dtype)
            for name, shape in shapes.items()
        }

    def run(self, **keywords):
        return fp8blk.moe(*self.arguments(), block_size=self.block_size, **keywords)

    def check(self, activation="silu", factor=1.0, on_input=False, combine=True, arguments=None, **keywords):
        out = fp8blk.moe(
            *(arguments or self.arguments()),
            block_size=self.block_size,
            activation=activation,
            routed_scaling_factor=factor,
            apply_router_weight_on_input=on_input,
            combine=combine,
            **keywords,
        )
        operands = (self.x, self.w13.values, self.w2.values, self.ids, self.weights)
        expected = oracle.moe(*operands, self.block_size[1], activation, factor, on_input, **keywords)
        expected = expected.sum(1) if combine else expected
        assert (out.shape, out.dtype) == (expected.shape, self.x.dtype) and out.is_contiguous()
        # The tensor cores' small errors in the first product move some of the second's codes by a step.
        row_limit, limit = (0.08, 0.03) if out.is_cuda else (0.03, 0.005)
        assert ((out - expected).norm(dim=-1) <= row_limit * expected.norm(dim=-1)).all()
        assert (out - expected).norm() <= limit * expected.norm()

    def assert_fused_experts_give_the_bits_of_grouped_products(self, **keywords):
        """On sm90 one kernel does the work for few rows an expert, unless the tokens' rows are misaligned."""
        x, *rest = self.arguments()
        grouped = fp8blk.moe(restrided(x, "misaligned"), *rest, block_size=self.block_size, **keywords)
        oracle.assert_same_bits(self.run(**keywords), grouped)
