"""Gives one photograph the colours of another: ``python examples/colour_transfer.py [SOURCE PALETTE]``.

The default photographs come with scikit-image: a cat by Stefan van der Walt (CC0), and a rocket by
SpaceX (public domain).
"""

import argparse

import numpy as np
import skimage.data
import torch
from matplotlib.figure import Figure
from PIL import Image

from unmat.transport import sinkhorn_implicit


def histogram(pixels: torch.Tensor, levels: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the distinct colours, the share of the pixels that each has, and each pixel's colour."""
    colours, which, counts = (pixels * levels).round().unique(dim=0, return_inverse=True, return_counts=True)
    return colours / levels, counts / len(pixels), which


def recolour(source: torch.Tensor, palette: torch.Tensor) -> torch.Tensor:
    pixels = source.reshape(-1, 3)
    levels = 255 if source.is_cuda else 31  # A GPU has time for every colour.
    (x, a, which), (y, b, _) = histogram(pixels, levels), histogram(palette.reshape(-1, 3), levels)
    result = sinkhorn_implicit(x, y, a, b, epsilon=0.004, tolerance=0.01)
    print(f"Moved {len(x):,} colours onto {len(y):,} in {result.iterations} iterations.")
    moves = result.apply(y, normalize=True) - x
    return (pixels + moves[which]).clamp(0, 1).view(source.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="*", metavar="FILE")
    parser.add_argument("--output", default="colour_transfer.jpg")
    arguments = parser.parse_args()
    if len(arguments.photographs) not in (0, 2):
        parser.error("give two photographs, or none")
    given = [np.array(Image.open(path).convert("RGB")) for path in arguments.photographs]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = [
        torch.tensor(image, device=device) / 255
        for image in given or (skimage.data.cat(), skimage.data.rocket())
    ]

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    panels = zip(
        figure.subplots(1, 3), ("Source", "Palette", "Result"), (*images, recolour(*images)), strict=True
    )
    for axes, title, image in panels:
        axes.imshow(image.cpu())
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(arguments.output)
    print(f"Wrote {arguments.output}.")


if __name__ == "__main__":
    main()
