"""Balanced routing in plain PyTorch. ``_cuda/route_tokens.cu`` takes the same steps.

Tokens choose their best experts by score minus price. First the prices follow the loads. Then
overloaded experts shed the tokens that lose least by moving, until none is overloaded.
"""

import math

import torch
from torch import Tensor

PRICE_ROUNDS, BID_ROUNDS = 48, 512
FIRST_STEP, STEP_GROWTH = 0.03, 1.01  # of a bid, in units of the typical gap to a token's next expert
FEW = 0.003  # So small a share of the choices can go straight to any expert with room.
HUGE = 1e30  # Scores are clamped to it, and NaN is the lowest.


def capacity_of(tokens: int, top_k: int, experts: int, capacity_factor: float) -> int:
    """Return ⌈capacity_factor × tokens × top_k / experts⌉, where 1.1 × 10 is 11 and not just above."""
    return math.ceil(min(capacity_factor * tokens * top_k / experts, tokens) * (1 - 2.0**-50))


def route(logits: Tensor, mask: Tensor | None, top_k: int, capacity_factor: float) -> Tensor:
    """Return the experts [B, tokens, top_k] of ``logits`` [B, tokens, experts], best first."""
    chosen = logits.new_full((*logits.shape[:2], top_k), -1, dtype=torch.int64)
    for problem, scores in enumerate(logits):
        live = slice(None) if mask is None else mask[problem]
        scores = scores[live].float().nan_to_num(-HUGE).clamp(-HUGE, HUGE)
        if len(scores):
            experts = _balance(scores, top_k, capacity_factor).sort(1).values
            order = scores.gather(1, experts).argsort(dim=1, descending=True, stable=True)
            chosen[problem, live] = experts.gather(1, order)
    return chosen


def _loads(chosen: Tensor, experts: int) -> Tensor:
    return chosen.flatten().bincount(minlength=experts)


def _balance(scores: Tensor, top_k: int, capacity_factor: float) -> Tensor:
    tokens, experts = scores.shape
    capacity = capacity_of(tokens, top_k, experts, capacity_factor)
    best, chosen = scores.topk(min(top_k + 1, experts))
    if _loads(chosen[:, :top_k], experts).max() <= capacity:
        return chosen[:, :top_k]
    gaps = best[:, -2] - best[:, -1]
    unit = float(gaps[(gaps > 0) & (gaps < HUGE / 2)].log().mean().exp().nan_to_num(1))
    prices, chosen = _find_prices(scores, top_k, capacity, unit)
    return _shed(scores, prices, chosen, capacity, unit)


def _find_prices(scores: Tensor, top_k: int, capacity: int, unit: float) -> tuple[Tensor, Tensor]:
    """Move each price by its expert's excess, with a gain that grows until the excess changes sign."""
    experts = scores.shape[1]
    prices, last = scores.new_zeros(2, experts)
    gains = torch.full_like(prices, unit)
    for at in range(PRICE_ROUNDS + 1):
        chosen = (scores - prices).topk(top_k).indices
        excess = _loads(chosen, experts) - capacity
        excess = torch.where((prices == 0) & (excess < 0), 0, excess)
        if at == PRICE_ROUNDS or excess.abs().sum() <= 2 * FEW * chosen.numel():
            break
        gains = torch.where(excess * last > 0, 1.4 * gains, torch.where(excess * last < 0, gains / 2, gains))
        prices, last = (prices + gains * (excess.float() / capacity).clamp(max=1)).clamp(0, HUGE), excess
    return prices, chosen


def _shed(scores: Tensor, prices: Tensor, chosen: Tensor, capacity: int, unit: float) -> Tensor:
    """Move tokens out of overloaded experts, raising those experts' prices as in an auction.

    After the bidding, tokens move only to experts with room. That always makes progress: an
    overloaded expert has more tokens than one with room, so one of them is not there yet.
    """
    tokens, experts = scores.shape
    step, at = FIRST_STEP * unit, 0
    while (excess := _loads(chosen, experts) - capacity).max() > 0:
        movers = (excess[chosen] > 0).any(1).nonzero()[:, 0]
        values, held = scores[movers] - prices, chosen[movers]
        regret, slot = torch.where(excess[held] > 0, values.gather(1, held), math.inf).min(1)
        values.scatter_(1, held, -math.inf)
        bidding = at < BID_ROUNDS and excess.relu().sum() > FEW * chosen.numel()
        if not bidding:
            values[:, excess >= 0] = -math.inf
        offered, target = values.max(1)
        regret -= offered
        source = held.gather(1, slot[:, None])[:, 0]
        # An expert deals its tokens into as many lanes as it has too many, and each lane's cheapest goes.
        lane = source * tokens + ((movers * (2 * at + 1) * 40503 & 0xFFFFFFFF) >> 8) % excess[source]
        order = regret.argsort(stable=True)
        order = order[lane[order].argsort(stable=True)]
        going = order[(lane[order].diff(prepend=lane.new_tensor([-1])) != 0) & (regret[order] < math.inf)]
        chosen[movers[going], slot[going]] = target[going]
        if bidding:
            least = torch.zeros_like(prices).scatter_reduce(
                0, source[going], regret[going], "amin", include_self=False
            )
            prices = torch.where(excess > 0, (prices + least.clamp(min=0) + step).clamp(max=HUGE), prices)
            step *= STEP_GROWTH
        at += 1
    return chosen
