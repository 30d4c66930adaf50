"""Runs the loops of ``graph.py`` in pieces, between which Ctrl-C is seen."""

import numpy as np

from ..._core._cpu.distances import Array
from ..._flow.edges import PICKS, Edges
from ..._runtime import cdiv
from ..._runtime.cpu import WORK_PER_CALL, stop_if_cancelled
from .._matching import Matching
from . import graph


def _arrays(edges: Edges, matching: Matching) -> list[Array]:
    return [tensor.numpy() for tensor in (edges.starts, edges.columns, edges.costs, *matching)]


def bid(edges: Edges, matching: Matching, epsilon: float, radius: float, rounds: int) -> None:
    arrays, levels = _arrays(edges, matching), np.empty(len(matching.paid))
    bidders = graph.undo_loose(*arrays, epsilon, levels)
    while rounds > 0 and len(bidders):
        stop_if_cancelled()
        some = min(rounds, cdiv(WORK_PER_CALL, 4 * PICKS * len(bidders)))
        bidders, rounds = graph.bid(*arrays, epsilon, levels + radius, bidders, some), rounds - some


def augment(edges: Edges, matching: Matching) -> None:
    arrays, rows = _arrays(edges, matching), np.flatnonzero(matching.columns.numpy() < 0)
    step = cdiv(WORK_PER_CALL, 4 * len(edges.rows))
    for first in range(0, len(rows), step):
        stop_if_cancelled()
        if not graph.augment(*arrays, rows[first : first + step]):
            return
