"""Token embeddings whose rows are lattice codes, and the heads that are tied to them."""

from typing import Self

import torch
from torch import Tensor, nn

from . import _dense
from ._converted import Converted, ConvertedLinear
from ._quantized import Table
from ._recast import Recast


def token_embeddings(model: nn.Module) -> list[nn.Module]:
    """Return its dense embeddings; of a Transformers model, only the tokens'. The others are small."""
    found = [
        part for part in model.modules() if isinstance(part, nn.Embedding) and not isinstance(part, Converted)
    ]
    pretrained = [part for part in model.modules() if _dense.is_pretrained(part)]
    if not pretrained:
        return list(found)
    inputs = []
    for part in pretrained:
        try:
            inputs.append(part.get_input_embeddings())  # type: ignore[operator]
        except NotImplementedError:  # It reads no tokens.
            continue
    return [part for part in found if part in inputs]


def _tied_weight(table: Table, weights: dict[int, nn.Parameter]) -> nn.Parameter:
    if id(table) not in weights:
        weights[id(table)] = nn.Parameter(table.weight.clone())
    return weights[id(table)]


class LatticeEmbedding(Recast, nn.Embedding):
    """Of the modules that are tied, one has the table as a child, so that it is moved and stored once."""

    table: Table

    @classmethod
    def _bases(cls, dense_class: type[nn.Module]) -> tuple[type, ...]:
        # A subclass that scales its lookups keeps its forward, and reaches ours through super().
        return (cls,) if dense_class is nn.Embedding else (dense_class, cls)

    @classmethod
    def _of(cls, dense: nn.Module, table: Table, is_owner: bool) -> Self:
        module = cls._without_weights(dense, ("weight",))
        if is_owner:
            module.table = table.train(dense.training)
        else:
            vars(module)["table"] = table
        return module

    def forward(self, input: Tensor) -> Tensor:
        matrix, like = self.table.matrix, self.table._like
        # Unlike indexing, embedding refuses a negative id.
        ids = nn.functional.embedding(
            input.to(like.device), torch.arange(len(matrix), device=like.device)[:, None]
        )
        rows = matrix[ids.flatten()].dequantize(like.dtype, backend=self.table._backend)
        return rows.view(*input.shape, self.embedding_dim).to(input.device)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dense weight, which is read-only."""
        return self.table.weight

    def _dense(self, weights: dict[int, nn.Parameter]) -> nn.Module:
        return self._with_weights({"weight": _tied_weight(self.table, weights)}, "table")


class TiedLinear(ConvertedLinear):
    """A head that multiplies by an embedding's table, and has only its bias to itself."""

    table: Table

    def __init__(self, dense: nn.Module, table: Table) -> None:
        super().__init__(table.in_features, table.out_features, None, None)
        vars(self)["table"] = table
        self.register_parameter("bias", dense.bias)  # type: ignore[arg-type]
        self.train(dense.training)

    def forward(self, input: Tensor) -> Tensor:
        y = self.table(input.to(self.table._like.device)).to(input.device)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    @property
    def weight(self) -> Tensor:
        """The dense weight, which is read-only."""
        return self.table.weight

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )

    def _dense(self, weights: dict[int, nn.Parameter]) -> nn.Module:
        return _dense.linear_with(self, _tied_weight(self.table, weights))
