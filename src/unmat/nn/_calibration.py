"""The Gram matrices XᵀX of layers' inputs, from running their model on sample batches."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.gram import add_gram
from .._runtime.torch_compat import tree_map_only
from ._candidates import Candidate
from ._dense import features_of
from ._padding import Masks, masks_of, real_rows

Batch = Mapping[str, Any] | Tensor

_PASS_BYTES = 2**31  # A model whose Gram matrices take more is run once for each group of layers.


def checked_batches(calibration: Iterable[Batch] | Batch) -> list[Batch]:
    """Return the batches as a list, since they may be needed more than once."""
    is_one = isinstance(calibration, (Mapping, Tensor)) or not isinstance(calibration, Iterable)
    batches: list[Any] = [calibration] if is_one else list(calibration)
    for batch in batches:
        if not isinstance(batch, (Mapping, Tensor)):
            raise TypeError(
                "calibration must hold batches, each a dict of the model's keyword arguments or one input "
                f"tensor; got {type(batch).__name__}."
            )
    if not batches:
        raise ValueError("calibration holds no batch. To convert without one, pass None.")
    return batches


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


class _Recorder:
    """Sums the Gram matrices of some layers, each over the real positions of the sequence that it sees."""

    def __init__(self, model: nn.Module, group: Sequence[Candidate]) -> None:
        self.model = model
        self.grams: dict[nn.Module, Tensor | None] = {candidate.layer: None for candidate in group}
        self.length_first = any(getattr(part, "batch_first", True) is False for part in model.modules())
        encoders = (part for name, part in model.named_modules() if name.rpartition(".")[2] == "encoder")
        self.encoder = next(encoders, None)
        self.masks = Masks()
        self.encoded: Tensor | None = None

    def _note_encoded(self, encoder: nn.Module, inputs: object, output: Any) -> None:
        self.encoded = output if isinstance(output, Tensor) else output[0]

    def _record(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> None:
        x = (*args, *kwargs.values())[0]
        # Past the encoder, only cross-attention's keys and values still come from the source sequence.
        sees_target = self.encoded is not None and x is not self.encoded
        mask = self.masks.target if sees_target else self.masks.source
        self.grams[layer] = add_gram(self.grams[layer], real_rows(x, mask, self.length_first))

    def run(self, batch: Batch) -> None:
        self.masks, self.encoded = masks_of(self.model, batch), None
        device = next(self.model.parameters()).device
        with contextlib.ExitStack() as hooks, _evaluating(self.model):
            for layer in self.grams:
                hooks.enter_context(layer.register_forward_hook(self._record, with_kwargs=True))
            if self.masks.has_target and self.encoder is not None:
                hooks.enter_context(self.encoder.register_forward_hook(self._note_encoded))
            if isinstance(batch, Tensor):
                self.model(batch.to(device))
            else:
                self.model(**tree_map_only(Tensor, lambda tensor: tensor.to(device), dict(batch)))


def _groups(candidates: Sequence[Candidate]) -> Iterator[list[Candidate]]:
    group: list[Candidate] = []
    taken = 0
    for candidate in candidates:
        size = 8 * features_of(candidate.layer)[0] ** 2
        if group and taken + size > _PASS_BYTES:
            yield group
            group, taken = [], 0
        group.append(candidate)
        taken += size
    if group:
        yield group


def with_grams(
    model: nn.Module, candidates: Sequence[Candidate], batches: Sequence[Batch]
) -> Iterator[tuple[Candidate, Tensor | None]]:
    """Yield each layer with its inputs' Gram matrix, or with None if no real position reached it."""
    for group in _groups(candidates):
        recorder = _Recorder(model, group)
        for batch in batches:
            recorder.run(batch)
        for candidate in group:
            yield candidate, recorder.grams.pop(candidate.layer)
