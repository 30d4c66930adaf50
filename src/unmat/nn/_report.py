"""What a conversion did to each layer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One dense layer. ``reason`` says why it was skipped, and is None if it was converted.

    Weights and bytes are counted without the bias, and bytes only if it was converted. ``error`` is relative,
    in the Frobenius norm: of the layer's outputs on the calibration, or without one, of its weight.
    """

    name: str
    in_features: int
    out_features: int
    weights_after: int
    bytes_before: int | None = None
    bytes_after: int | None = None
    sketch_size: int | None = None
    bits: int | None = None
    error: float | None = None
    reason: str | None = None

    @property
    def weights_before(self) -> int:
        """The dense layer's weights."""
        return self.in_features * self.out_features


def _outcome(layer: LayerReport) -> str:
    if layer.reason:
        return f"skipped: {layer.reason}"
    size = f"{layer.bits}-bit" if layer.bits else f"width {layer.sketch_size}"
    return f"{size}, error {layer.error:.3f}"


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """The model's dense layers, in its own order. It prints as a table."""

    layers: tuple[LayerReport, ...]

    @property
    def converted(self) -> tuple[LayerReport, ...]:
        """The layers that were replaced."""
        return tuple(layer for layer in self.layers if layer.reason is None)

    @property
    def skipped(self) -> tuple[LayerReport, ...]:
        """The layers that stay dense."""
        return tuple(layer for layer in self.layers if layer.reason is not None)

    def __repr__(self) -> str:
        width = max((len(layer.name) for layer in self.layers), default=0)
        lines = [
            f"{layer.name:{width}}  {layer.in_features:>6} -> {layer.out_features:<6}  " + _outcome(layer)
            for layer in self.layers
        ]
        if any(layer.bits for layer in self.layers):
            unit, sizes = "their bytes", [(layer.bytes_before, layer.bytes_after) for layer in self.converted]
        else:
            unit, sizes = "weights", [(layer.weights_before, layer.weights_after) for layer in self.layers]
        before, after = (sum(size[side] or 0 for size in sizes) for side in (0, 1))
        total = (
            f"{len(self.converted)} of {len(self.layers)} layers converted; {unit} {before:,} -> {after:,}"
        )
        return "\n".join((*lines, total))
