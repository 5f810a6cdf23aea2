"""The right answers, in float64 and by other means than fp8blk's own CPU kernels."""

import math

import torch

# Codes 0x00 to 0x7E, from the definition of e4m3.
CODE_VALUES = torch.tensor(
    [m * 2.0**-9 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)][:-1],
    dtype=torch.float64,
)


def blocks(size, block):
    return 1 if block == -1 else math.ceil(size / block)


def spread(scales, shape, block_size):
    """One float64 scale for each value of a `[..., N, K]` tensor."""
    rows, columns = (
        torch.arange(size, device=scales.device) // (size + 1 if block == -1 else block)
        for size, block in zip(shape[-2:], block_size, strict=True)
    )
    return scales.double()[..., rows, :][..., columns]


def values(codes, scales, block_size):
    return codes.double() * spread(scales, codes.shape, block_size)


def nearest_codes(quotients):
    """Code bytes by search: the nearest, ties to the even one, saturated."""
    midpoints = ((CODE_VALUES[:-1] + CODE_VALUES[1:]) / 2).to(quotients.device)
    magnitudes = quotients.double().abs().contiguous()
    below, above = torch.bucketize(magnitudes, midpoints), torch.bucketize(magnitudes, midpoints, right=True)
    codes = torch.where(below % 2 == 0, below, above) + 0x80 * quotients.signbit()
    return codes.masked_fill(quotients.isnan(), 0x7F).to(torch.uint8)


def block_amax(x, block_size):
    (n, k), (bn, bk) = x.shape, block_size
    rows = torch.arange(n, device=x.device) // (n + 1 if bn == -1 else bn)
    columns = torch.arange(k, device=x.device) // (k + 1 if bk == -1 else bk)
    index = (rows[:, None] * blocks(k, bk) + columns).flatten()
    amax = torch.zeros(blocks(n, bn), blocks(k, bk), dtype=torch.float64, device=x.device)
    magnitudes = x.double().abs().nan_to_num(nan=math.inf, posinf=math.inf)
    amax.view(-1).scatter_reduce_(0, index, magnitudes.flatten(), "amax")
    return amax


def quantize(x, block_size, power_of_two=False, eps=1e-10):
    """Codes and float32 scales of a matrix. A float64 quotient of floats rounds to the float32 quotient."""
    if block_size[0] == 1 and len(x) > 1 and x.numel() > 1 << 25:  # each value takes some 80 bytes below
        halves = [quantize(half, block_size, power_of_two, eps) for half in x.chunk(2)]
        return tuple(map(torch.cat, zip(*halves, strict=True)))
    amax = block_amax(x, block_size)
    scales = (amax.clamp(min=torch.tensor(eps).item()) / 448).float().double().clamp(min=2.0**-127)
    if power_of_two:
        mantissas, _ = torch.frexp(scales)
        scales = torch.where(mantissas == 0.5, scales, scales / mantissas)
    scales = scales.float().masked_fill(amax.isinf(), math.nan)
    codes = nearest_codes((x.double() / spread(scales, x.shape, block_size)).float())
    return codes.view(torch.float8_e4m3fn), scales


def exponent_bytes(scales):
    return (torch.frexp(scales.double())[1] + 126).masked_fill(scales.isnan(), 255).to(torch.uint8)


def packed(scales, spare=0):
    groups = scales.shape[-1]
    words = torch.empty(*scales.shape[:-1], blocks(groups, 4), dtype=torch.int32, device=scales.device)
    if words.numel():
        words.view(torch.uint8).fill_(spare)[..., :groups] = exponent_bytes(scales)
    return words


def activated(x, activation="silu", swiglu_limit=None, swiglu_alpha=1.0, swiglu_beta=0.0):
    if activation == "relu2":
        return x.double().relu() ** 2
    gate, up = x.double().chunk(2, dim=-1)
    if activation != "silu":
        return torch.nn.functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up
    if swiglu_limit is not None:
        gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
    return gate * torch.sigmoid(swiglu_alpha * gate) * (up + swiglu_beta)


def moe(
    x,
    w13,
    w2,
    ids,
    weights,
    bk,
    activation="silu",
    factor=1.0,
    on_input=False,
    w13_bias=None,
    w2_bias=None,
    scale_format="fp32",
    **swiglu,
):
    """Each slot's weighted output. `w13` and `w2` hold float64 values."""

    def requantized(rows):
        return values(*quantize(rows, (1, bk), power_of_two=scale_format != "fp32"), (1, bk))

    def biased(rows, bias):
        return rows if bias is None else rows + bias[experts].double()

    tokens, slots = torch.where((ids >= 0) & (ids < len(w13)))
    experts, weight = ids[tokens, slots], weights[tokens, slots, None].double()

    def through(rows, w):
        out = rows.new_zeros(len(rows), w.shape[1])
        for expert in experts.unique().tolist():
            out[experts == expert] = rows[experts == expert] @ w[expert].T
        return out.to(x.dtype).double()

    h = biased(through(requantized(x)[tokens], w13) * (weight if on_input else 1), w13_bias)
    y = biased(through(requantized(activated(h, activation, **swiglu).float()), w2), w2_bias)
    out = torch.zeros(*ids.shape, x.shape[1], dtype=torch.float64, device=x.device)
    out[tokens, slots] = y * (1 if on_input else weight)
    return out * factor


def bits(tensor):
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(integers[tensor.element_size()])


def assert_same_bits(got, expected, note=""):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
    got_bits, expected_bits = bits(got), bits(expected).to(got.device)
    if not torch.equal(got_bits, expected_bits):
        wrong = (got_bits != expected_bits).nonzero()
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{note}: {len(wrong)} of {got.numel()} differ, from {first} to {tuple(wrong[-1].tolist())}; "
            f"the first has bits {got_bits[first].item():#x}, expected {expected_bits[first].item():#x}"
        )


def relative_error(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).item()


def assert_product(out, a, w, bias=None, note=""):
    """Holds `out` to `a @ w.T + bias`, given float64 values, element by element and as a whole."""
    expected = a @ w.T + (0 if bias is None else bias.double())
    assert out.shape == expected.shape, note
    # Tensor cores keep about 14 bits inside a K block, so errors scale with the terms and not with their sum.
    terms = (a.square() @ w.square().T).sqrt()
    rounding = torch.finfo(out.dtype).eps / 2
    allowed = terms * (4e-3 if out.is_cuda else 1e-5) + expected.abs() * rounding * 1.01 + 1e-7
    wrong = (~((out.double() - expected).abs() <= allowed)).nonzero()
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{note}: {len(wrong)} of {tuple(out.shape)} are wrong, in rows {wrong[0, 0]}-{wrong[-1, 0]} and "
            f"columns {wrong[:, 1].min()}-{wrong[:, 1].max()}; {first} is {out[first].item()}, expected "
            f"{expected[first].item()}; relative error {relative_error(out, expected):.2e}"
        )
    if out.numel() >= 4096 and a.shape[1] >= 128:  # enough for the rounding errors to average out
        limits = {torch.bfloat16: 2e-3, torch.float16: 6e-4, torch.float32: 5e-4 if out.is_cuda else 1e-6}
        assert relative_error(out, expected) <= limits[out.dtype], note
