"""What layers' inputs are like, from running their model on sample batches: mostly Gram matrices XᵀX."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.gram import add_gram
from .._runtime.torch_compat import tree_map_only
from ._blocks import PausedPass, blocks_of, lent_to, pausing
from ._candidates import Candidate, matrix_shapes
from ._experts import is_dense_experts
from ._padding import masks_of, real_rows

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
    # Transformers' caches would keep every batch's keys and values.
    configs = [getattr(module, "config", None) for module in modes]
    caching: list[Any] = [config for config in configs if getattr(config, "use_cache", None) is True]
    try:
        model.eval()
        for config in caching:
            config.use_cache = False
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        for config in caching:
            config.use_cache = True


class _Sample:
    """A batch on its way through the model. It knows the real positions of the sequence that a layer sees."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.model, self.batch, self.masks = model, batch, masks_of(model, batch)
        self.encoded: Tensor | None = None

    def run(self) -> None:
        device = next((tensor.device for tensor in self.model.parameters() if not tensor.is_meta), None)
        if isinstance(self.batch, Tensor):
            self.model(self.batch.to(device))
        else:
            self.model(**tree_map_only(Tensor, lambda tensor: tensor.to(device), dict(self.batch)))

    def mask_for(self, x: Tensor) -> Tensor | None:
        # Past the encoder, only cross-attention's keys and values still come from the source sequence.
        encoded = self.encoded if self.masks.has_target else None
        is_source = (
            encoded is None or x is encoded or (x.shape == encoded.shape and torch.equal(x, encoded.to(x)))
        )
        return self.masks.source if is_source else self.masks.target


class _Recorder:
    """Gathers the evidence for layers: the Gram matrix of a dense one's inputs, and the calls of experts."""

    def __init__(self, model: nn.Module, device: torch.device | None) -> None:
        self.device = device
        self.length_first = any(getattr(part, "batch_first", True) is False for part in model.modules())
        self.encoders = [
            part for name, part in model.named_modules() if name.rpartition(".")[2] == "encoder"
        ][:1]
        self.evidence: dict[nn.Module, Any] = {}
        self.sample: Any = None

    def _note_encoded(self, encoder: nn.Module, inputs: object, output: Any) -> None:
        if self.sample.masks.has_target:
            self.sample.encoded = output if isinstance(output, Tensor) else output[0]

    def _record(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> None:
        x, *rest = *args, *kwargs.values()
        mask = self.sample.mask_for(x)
        rows = real_rows(x, mask, self.length_first).to(self.device)
        if not is_dense_experts(layer):
            self.evidence[layer] = add_gram(self.evidence.get(layer), rows)
        elif len(rows):
            self.evidence.setdefault(layer, []).append(
                (rows.clone(), real_rows(rest[0], mask, self.length_first))
            )

    @contextlib.contextmanager
    def watching(self, candidates: Iterable[Candidate]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for candidate in candidates:
                hooks.enter_context(candidate.layer.register_forward_hook(self._record, with_kwargs=True))
            for encoder in self.encoders:
                hooks.enter_context(encoder.register_forward_hook(self._note_encoded))
            yield

    def hand_over(self, candidates: Iterable[Candidate]) -> Iterator[tuple[Candidate, Any]]:
        return ((candidate, self.evidence.pop(candidate.layer, None)) for candidate in candidates)


def _groups(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    groups: list[list[Candidate]] = [[]]
    taken = 0
    for candidate in candidates:
        size = sum(8 * inputs**2 for inputs, _ in matrix_shapes(candidate).values())
        if groups[-1] and taken + size > _PASS_BYTES:
            groups.append([])
            taken = 0
        groups[-1].append(candidate)
        taken += size
    return groups


def _block_by_block(
    recorder: _Recorder,
    samples: Sequence[_Sample],
    members: dict[nn.Module, list[Candidate]],
    device: torch.device | None,
) -> Generator[tuple[Candidate, Any]]:
    """Take all samples through the model together. A block's members are yielded before they pass it."""
    order, passes = list(members), {sample: PausedPass(sample.run) for sample in samples}
    with pausing(order, passes.values()):
        for recorder.sample, paused in passes.items():
            paused.begin()
        while blocks := {paused.block for paused in passes.values() if paused.block is not None}:
            block = min(blocks, key=order.index)
            here = [(sample, paused) for sample, paused in passes.items() if paused.block is block]
            if waiting := members[block]:
                with lent_to(device, block), recorder.watching(waiting):
                    for recorder.sample, paused in here:
                        paused.rehearse(device)
                members[block] = [one for one in waiting if recorder.evidence.get(one.layer) is None]
                yield from recorder.hand_over(
                    [one for one in waiting if recorder.evidence.get(one.layer) is not None]
                )
            with lent_to(device, block):
                for recorder.sample, paused in here:
                    paused.proceed(device)
    yield from recorder.hand_over(one for waiting in members.values() for one in waiting)


def with_evidence(
    model: nn.Module,
    candidates: Sequence[Candidate],
    batches: Sequence[Batch] | None,
    block_by_block: bool,
    device: torch.device | None,
) -> Generator[tuple[Candidate, Any]]:
    """Yield each layer with its evidence, or with None if no real position reached it."""
    blind = [one for one in candidates if batches is None or isinstance(one.layer, nn.Embedding)]
    yield from ((candidate, None) for candidate in blind)
    if batches is None:
        return
    seeing = [one for one in candidates if not isinstance(one.layer, nn.Embedding)]
    members = blocks_of(model, seeing) if block_by_block else {}
    inside = {one.layer for own in members.values() for one in own}
    recorder = _Recorder(model, device)
    for group in _groups([one for one in seeing if one.layer not in inside]):
        samples = [_Sample(model, batch) for batch in batches]
        # On another device, a layer outside the blocks is run there too, as a block with no members.
        stops: dict[nn.Module, list[Candidate]] = members | {one.layer: [] for one in group if device}
        with _evaluating(model), recorder.watching(group):
            if stops:
                yield from _block_by_block(recorder, samples, stops, device)
            else:
                for recorder.sample in samples:
                    recorder.sample.run()
        yield from recorder.hand_over(group)
        members = {block: [] for block in members if device}
