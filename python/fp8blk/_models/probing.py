"""Finds out what a module computes, by running its own forward pass on small weights of our choosing.

Names and flags only suggest candidates. A candidate counts once it has given the module's own results.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._activation import GATED, Activation
from .._backends.reference.fused_quantizers import activate

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_ACCELERATE_ATTRIBUTES = ("_hf_hook", "_old_forward", "forward")
_SMALL_INNER = 6
_HUGE = 2.0**20
_AFTER_DOWN = "_apply_post_expert_norm"


class Layout(NamedTuple):
    """A module's weight is `[..., K, N]` if transposed. Gate and up are "stacked" or "interleaved" in it."""

    transposed: bool = False
    halves: str | None = None


class FoundExperts(NamedTuple):
    layouts: dict[str, Layout]
    keywords: dict[str, Any]
    after_down: Callable[[Tensor, Tensor], Tensor] | None


def settings(module: nn.Module) -> dict[str, Any]:
    plain = (bool, int, float, str, type(None))
    return {k: v for k, v in vars(module).items() if k not in _BASE_ATTRIBUTES and isinstance(v, plain)}


def stateful_children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if [*child.parameters(), *child.buffers()]}


def shell_of(module: nn.Module) -> nn.Module:
    """A module of the same class, settings and children, with no hooks and its own parameters on meta."""
    shell = copy.copy(module)
    nn.Module.__init__(shell)
    for name in _ACCELERATE_ATTRIBUTES:
        vars(shell).pop(name, None)
    shell.training = module.training
    shell._modules.update(module._modules)
    for name, p in module._parameters.items():
        empty = None if p is None else torch.empty(p.shape, dtype=p.dtype, device="meta")
        shell._parameters[name] = None if empty is None else nn.Parameter(empty, requires_grad=False)
    return shell


@contextlib.contextmanager
def _on_the_side() -> Iterator[None]:
    """Whatever the caller has set up, and without drawing from the caller's random numbers."""
    with (
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        torch.random.fork_rng([]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _random(*shape: int) -> Tensor:
    """Normal values. Its rows overlap in memory, so that a large stack costs little."""
    strides = [1 + 2 * dimension for dimension in reversed(range(len(shape)))]
    length = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return torch.randn(length, dtype=torch.float32).as_strided(shape, strides)


def _agree(result: Any, expected: Tensor) -> bool:
    return (
        isinstance(result, Tensor)
        and (result.shape, result.dtype) == (expected.shape, expected.dtype)
        and bool(((result - expected).norm(dim=-1) <= 2e-4 * expected.norm(dim=-1)).all())
    )


def linear_kind(module: nn.Module) -> str | None:
    """For a subclass of `nn.Linear`: "plain", "grouped" (runs of rows have their own inputs) or None."""
    classes = type(module).__mro__[: type(module).__mro__.index(nn.Linear)]
    methods = {name for own in classes for name, value in vars(own).items() if hasattr(value, "__get__")}
    known = {"__init__", "__dict__", "__weakref__", "forward", "reset_parameters", "extra_repr", "__repr__"}
    if methods - known or module._modules or len(inspect.signature(module.forward).parameters) != 1:
        return None
    forwards = [inspect.unwrap(vars(own)["forward"]) for own in classes if "forward" in vars(own)]
    read = {name for forward in forwards for name in forward.__code__.co_names} & vars(module).keys()
    groups = getattr(module, "n_groups", 1) if "n_groups" in read else 1
    if read - {"n_groups", "in_features", "out_features"}:  # with another setting it may do something else
        return None
    probe: Any = shell_of(module)
    probe.out_features, probe.in_features = n, k = 3 * groups, 8
    with _on_the_side():
        w, bias = _random(n, k).clone(), None if module._parameters.get("bias") is None else _random(n)
        probe._parameters.update(weight=w, bias=bias)
        x = _random(4, groups, k) * torch.logspace(-2, 5, 4, dtype=torch.float32)[:, None, None]
        expected = F.linear(x, w, bias).unflatten(2, (groups, -1)).diagonal(dim1=1, dim2=2).mT
        try:
            is_right = _agree(probe(x), expected)
            is_right &= probe.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
        except Exception:  # it is not called so
            return None
    return None if not is_right else "grouped" if "n_groups" in read else "plain"


class OwnActivation:
    """A module's own activation, as a function of `[..., gate | up]`, or of `[..., up]` without a gate."""

    def __init__(self, shell: Any, halves: str | None) -> None:
        self.shell, self.halves = shell, halves

    def __call__(self, h: Tensor) -> Any:
        if self.halves is None:
            return self.shell.act_fn(h)
        gate, up = h.chunk(2, dim=-1)
        if not hasattr(self.shell, "_apply_gate"):
            return self.shell.act_fn(gate) * up
        return self.shell._apply_gate(
            torch.stack([gate, up], -1).flatten(-2) if self.halves == "interleaved" else h
        )


class _ExpertsProbe:
    """A copy of an experts module, taken to hold its weights in one layout."""

    def __init__(
        self,
        shell: nn.Module,
        names: Sequence[str],
        biases: Sequence[str],
        is_batched: bool,
        layout: Layout,
        inner: int,
    ) -> None:
        self.names, self.biases, self.is_batched, self.layout = names, biases, is_batched, layout
        down = shell.get_parameter(names[1])
        self.count, self.hidden, self.inner = len(down), down.shape[2 if layout.transposed else 1], inner
        self.rows = 2 * inner if layout.halves else inner
        self.module: Any = shell_of(shell)
        for name, child in shell.named_children():
            self.module._modules[name] = own = copy.deepcopy(child).to_empty(device="cpu").float()
            originals = itertools.chain(child.parameters(), child.buffers())
            for tensor, original in zip((*own.parameters(), *own.buffers()), originals, strict=True):
                tensor.copy_(torch.rand(tensor.shape) + 0.5 if original.is_meta else original)
        self.module.eval()
        config: Any = copy.copy(getattr(shell, "config", None))
        if hasattr(config, "_experts_implementation_internal"):
            config._experts_implementation_internal = "eager"  # the class's own forward pass
            self.module.config = config

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, tensors: Sequence[Tensor]) -> Any:
        """`tensors` are both weights `[E, N, K]` and both biases, with gate before up."""
        first, second, first_bias, second_bias = tensors
        if self.layout.halves == "interleaved":
            order = torch.arange(self.rows).view(2, -1).T.flatten()
            first, first_bias = first[:, order], first_bias[:, order]
        for name, w, bias in zip(self.names, (first, second), (first_bias, second_bias), strict=True):
            self.module._parameters[name] = w.mT if self.layout.transposed else w
            if f"{name}_bias" in self.biases:
                self.module._parameters[f"{name}_bias"] = bias
        if not self.is_batched:
            return self.module(x, ids, weights)
        each = self.module(x.repeat(self.count, 1)).view(self.count, *x.shape)
        return (each[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)

    def _activation_at(self, gate: Tensor, up: Tensor) -> Tensor:
        """The weights are such that the first output is the activation of the first two inputs."""
        first, second = (
            torch.zeros(shape).float() for shape in ((self.rows, self.hidden), (self.hidden, self.inner))
        )
        first[0, 0] = 1
        first[self.rows - self.inner, :2] = torch.tensor([0, 1])
        second[0, 0] = 1
        x = F.pad(torch.stack([gate, up], dim=1), (0, self.hidden - 2)).float()
        alike = (first, second, torch.zeros_like(first[:, 0]), torch.zeros_like(second[:, 0]))
        tensors = [tensor.expand(self.count, *tensor.shape) for tensor in alike]
        ids = torch.zeros(len(x), 1, dtype=torch.int64)
        setattr(self.module, _AFTER_DOWN, lambda y, *_: y)
        try:
            result: Tensor = self._run(x, ids, torch.ones_like(x[:, :1]), tensors)[:, 0]
        finally:
            delattr(self.module, _AFTER_DOWN)
        return result

    def _swiglu(self) -> Activation:
        """The limit, alpha and beta that it has if it is a SwiGLU at all."""
        gate = 0.25
        ups = torch.tensor([0, gate, _HUGE])
        at_zero, at_gate, at_huge = self._activation_at(torch.full_like(ups, gate), ups).tolist()
        if at_gate == at_zero:
            return Activation()
        beta = round(gate * at_zero / (at_gate - at_zero), 4) + 0.0
        sigmoid = at_gate / (gate + beta) / gate if gate + beta else 0.0
        if not 0 < sigmoid < 1:
            return Activation()
        limit, alpha = at_huge / (sigmoid * gate) - beta, math.log(sigmoid / (1 - sigmoid)) / gate
        return Activation(
            "silu", float(f"{limit:.5g}") if 0 < limit < _HUGE / 2 else None, round(alpha, 4), beta
        )

    def named_activation(self) -> Activation | None:
        """Its activation, if `moe` has it."""
        magnitudes = torch.logspace(-2, 5, 36, dtype=torch.float32)
        gate = torch.cat([magnitudes, -magnitudes, magnitudes.flip(0)])
        up = torch.cat([magnitudes, magnitudes, -magnitudes])
        result = self._activation_at(gate, up)
        if self.layout.halves:
            h, candidates = torch.stack([gate, up], dim=1), [*map(Activation, GATED), self._swiglu()]
        else:
            h, candidates = up[:, None], [Activation("relu2")]
        for candidate in candidates:
            expected = activate(h, candidate)[:, 0]
            size = activate(h.abs(), candidate)[:, 0].abs()
            if ((result - expected).abs() <= 1e-5 * (expected.abs() + size)).all():
                return candidate
        return None

    def pairs_rows(self, activation: Callable[[Tensor], Tensor]) -> bool:
        """Whether the first gate and the first up reach the first result alone."""
        h = _random(1, self.rows).clone()
        before = activation(h.clone())
        h[:, :: self.inner] += 1
        return torch.equal(activation(h)[:, 1:], before[:, 1:])

    def agrees(self, activation: Callable[[Tensor], Tensor], has_after_down: bool) -> bool:
        """Whether the module computes the experts that `nn.Experts` would, at small and at large values."""
        e = self.count
        first, second = (
            _random(e, self.rows, self.hidden) / self.hidden**0.5,
            _random(e, self.hidden, self.inner),
        )
        first_bias, second_bias = (
            _random(e, w.shape[1]) * (f"{name}_bias" in self.biases)
            for name, w in zip(self.names, (first, second), strict=True)
        )
        x = _random(6, self.hidden) * torch.tensor([0.1, 1, 3, 10, 100, 1e4]).float()[:, None]
        ids = torch.tensor([[0, e - 1], [e // 2, 0], [e - 1, 0]] * 2)[:, :e]
        weights = _random(*ids.shape).abs() + 0.25
        tensors = first, second, first_bias, second_bias
        h = torch.einsum("th,tknh->tkn", x, first[ids]) + first_bias[ids]
        y = (
            torch.einsum("si,shi->sh", activation(h.flatten(0, 1)), second[ids.flatten()])
            + second_bias[ids.flatten()]
        )
        if has_after_down:
            y = getattr(self.module, _AFTER_DOWN)(y, ids.flatten())
        expected = (y.unflatten(0, ids.shape) * weights[..., None]).sum(1)
        if not _agree(self._run(x, ids, weights, tensors), expected):
            return False
        # `nn.Experts` adds nothing for an id past the last, where a module may have experts of another kind.
        try:
            beyond = self._run(x, torch.full_like(ids, e), weights, tensors)
        except (IndexError, RuntimeError):
            return True
        return not beyond.any()


class _Match(NamedTuple):
    layout: Layout
    named: Activation | None
    pairs_rows: bool


def _layouts(first: torch.Size, second: torch.Size, is_gated: bool) -> Iterator[tuple[Layout, int]]:
    """The layouts that these shapes allow, each with its intermediate size."""
    for transposed in (False, True):
        (rows, width), (hidden, inner) = (s[:0:-1] if transposed else s[1:] for s in (first, second))
        if (
            first[0] == second[0]
            and (rows, width) == (2 * inner if is_gated else inner, hidden)
            and hidden > 1
        ):
            for halves in ("stacked", "interleaved") if is_gated else (None,):
                yield Layout(transposed, halves), inner


def experts(
    shell: nn.Module, names: Sequence[str], biases: Sequence[str], is_batched: bool
) -> FoundExperts | None:
    """How the module holds its weights and what it does between them, or None if no layer does the same."""
    first, second = (shell.get_parameter(name).shape for name in names)
    layouts = list(_layouts(first, second, names[0] == "gate_up_proj"))
    has_after_down = hasattr(shell, _AFTER_DOWN) and getattr(shell, "has_post_expert_norm", True)
    # An activation with parameters may be another one after loading.
    is_fixed = len(stateful_children(shell)) <= has_after_down
    matches: list[_Match] = []
    # A narrow copy is cheap. The real width is for a module that has it written down somewhere.
    for widths in ([(layout, _SMALL_INNER) for layout, _ in layouts], layouts):
        has_run = False
        for layout, inner in widths:
            with _on_the_side(), contextlib.suppress(Exception):  # it cannot run with weights of these shapes
                probe = _ExpertsProbe(shell, names, biases, is_batched, layout, inner)
                named = probe.named_activation() if is_fixed else None
                has_run |= is_fixed
                own = OwnActivation(probe.module, layout.halves)
                function = own if named is None else functools.partial(activate, activation=named)
                if probe.agrees(function, has_after_down):
                    matches.append(_Match(layout, named, probe.pairs_rows(function)))
                    if named is not None:
                        break
        if has_run or matches:
            break
    if not matches:
        return None
    # A module's own activation agrees with it however its rows are ordered, but pairs them in one order only.
    layout, named, _ = max(matches, key=lambda match: (match.named is not None, match.pairs_rows))
    keywords: dict[str, Any] = {
        "activation": OwnActivation(shell, layout.halves),
        "gated": bool(layout.halves),
    }
    if named is not None:
        keywords = dict(
            zip(("activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta"), named, strict=True)
        )
    by_name = {names[0]: layout, names[1]: Layout(layout.transposed)}
    return FoundExperts(by_name, keywords, getattr(shell, _AFTER_DOWN) if has_after_down else None)
