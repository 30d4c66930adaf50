"""The experts of a Transformers mixture, whose stacked weights are lattice codes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core.checks import check_same_device
from .._core.gram import add_gram
from .._runtime.torch_compat import children_of, has_hooks
from ..lattice._internal import combine_experts, fixed_experts, multiply_experts, pairs_by_expert, swiglu
from ._quantized import Table, as_autocast_would
from ._recast import Recast
from ._repeated_calls import LastCall, circumstances_of_experts
from ._weight import LazyWeight

Calls = Sequence[tuple[Tensor, Tensor]]  # tokens [T, hidden] and their experts [T, k]

# An expert that saw few tokens is fitted as if it had also seen this many for each input, of white noise.
_NOISE_TOKENS = 0.1


def is_dense_experts(module: Any) -> bool:
    """Say whether it follows Transformers' interface for experts, and is not converted."""
    marks = "is_transposed", "has_gate", "has_bias"
    return all(mark in vars(module) for mark in marks) and isinstance(
        getattr(module, "down_proj", None), nn.Parameter
    )


def stack_names(experts: Any) -> tuple[str, str]:
    """Name the two stacks of matrices."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stack_of(experts: Any, name: str) -> Tensor:
    """Return a dense stack as [experts, outputs, inputs]."""
    stack = getattr(experts, name)
    return stack.mT if experts.is_transposed else stack


def _as(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)  # Even a call that converts nothing takes a microsecond.


def _activated(experts: Any, y: Tensor) -> Tensor:
    return experts._apply_gate(y) if experts.has_gate else experts.act_fn(y)


def _is_swiglu(experts: Any) -> bool:
    """Say whether they have Transformers' own gate, with a SiLU that nothing listens to."""
    activation = children_of(experts).get("act_fn")
    if (
        not experts.has_gate
        or activation is None
        or type(activation).__name__ not in ("SiLU", "SiLUActivation")
    ):
        return False
    return getattr(experts._apply_gate, "__name__", "") == "_default_apply_gate" and not has_hooks(activation)


def expert_grams(experts: Any, calls: Calls) -> tuple[Tensor | None, Iterator[Tensor | None]]:
    """Return the Gram matrix of all tokens, and then that of each expert's own hidden units."""
    (tokens, chosen), first = map(torch.cat, zip(*calls, strict=True)), stack_names(experts)[0]
    stack = stack_of(experts, first)
    pairs = {own.start: places for own, places in pairs_by_expert(chosen, 1)}

    def of_hidden_units(expert: int) -> Tensor | None:
        if expert not in pairs:
            return None
        bias = getattr(experts, f"{first}_bias")[expert] if experts.has_bias else None
        own = tokens[pairs[expert] // chosen.shape[1]].to(stack)
        gram = add_gram(None, _activated(experts, nn.functional.linear(own, stack[expert], bias)))
        assert gram is not None
        gram.diagonal().add_(gram.trace() * _NOISE_TOKENS / len(own))
        return gram

    return add_gram(None, tokens), map(of_hidden_units, range(len(stack)))


class LatticeExperts(Recast):
    """Reads only the chosen experts' codes. On a GPU its forward pass never waits for the device."""

    tables: nn.ModuleDict
    _count: int

    @classmethod
    def _of(cls, dense: nn.Module, tables: Mapping[str, Table]) -> Self:
        module = cls._without_weights(dense, tuple(tables))
        module.tables, module._count = (
            nn.ModuleDict(tables).train(dense.training),
            len(stack_of(dense, "down_proj")),
        )
        return module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (first, second), (tokens, top_k) = self._replaced, top_k_index.shape
        if hidden_states.dim() != 2 or hidden_states.shape[0] != tokens:
            raise ValueError(f"hidden_states must be [{tokens}, hidden]; got {tuple(hidden_states.shape)}.")
        if top_k_weights.shape != top_k_index.shape:
            raise ValueError(f"top_k_weights must be [{tokens}, {top_k}]; got {tuple(top_k_weights.shape)}.")
        check_same_device("top_k_weights", top_k_weights, "the input", device := hidden_states.device)
        x, tables = as_autocast_would(hidden_states, device), children_of(children_of(self)["tables"])
        both, backend = self._multiply(tables, first, x, top_k_index, top_k), tables[first]._backend
        hidden = _activated(self, both) if is_compiling() or not _is_swiglu(self) else swiglu(both, backend)
        y = self._multiply(tables, second, _as(x.dtype, hidden), top_k_index, 1)
        return _as(hidden_states.dtype, combine_experts(y, top_k_weights, backend))

    def _multiply(
        self, tables: dict[str, Table], name: str, x: Tensor, chosen: Tensor, repeats: int
    ) -> Tensor:
        codes, scales, _ = matrix = (table := tables[name])._operands()
        key = circumstances_of_experts(x, chosen, matrix, seed := table._seeds[0])
        if key is not None and (last := table._last_call).products and key == last.key:
            (y,) = last.products(x, chosen)
        else:
            table._check_features(x)
            check_same_device("the input", x, "the experts", codes.device)
            check_same_device("top_k_index", chosen, "the experts", codes.device)
            operands, options = (x, chosen, codes, scales), (seed, self._count, repeats)
            if key is not None:
                fixed = fixed_experts(*operands, *options, table._backend) if key == last.key else None
                vars(table)["_last_call"] = LastCall(key, fixed)
            y = multiply_experts(*operands, table.in_features, *options, False, table._backend)
        return y + getattr(self, f"{name}_bias")[chosen.flatten()].to(y.dtype) if self.has_bias else y

    def _weight(self, name: str) -> Tensor:
        table: Any = self.tables[name]
        shape = self._count, table.out_features // self._count, table.in_features

        def decoded() -> Tensor:
            stack = table.weight.view(shape)
            return stack.mT.contiguous() if self.is_transposed else stack

        return LazyWeight(
            decoded, (shape[0], shape[2], shape[1]) if self.is_transposed else shape, table._like, False
        )

    def __getattr__(self, name: str) -> Any:
        return self._weight(name) if name in vars(self).get("_replaced", ()) else super().__getattr__(name)

    def _dense(self, weights: dict[int, nn.Parameter]) -> nn.Module:
        stacks = {name: nn.Parameter(self._weight(name).clone()) for name in self._replaced}
        return self._with_weights(stacks, "tables")
