"""Balanced routing in plain PyTorch. ``_cuda/route_tokens.cu`` takes the same steps.

Tokens choose their best experts by score minus price. The prices start from the experts' mean scores, and
follow the loads. Then overloaded experts shed the tokens that lose least by moving, until none is left.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

PRICE_ROUNDS, BID_ROUNDS = 48, 512
SAMPLE, MOST_PRICE = 512, 2.0**16  # tokens; and typical gaps, beside which float32 keeps the scores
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


class _Choice(NamedTuple):
    """Each token's best experts at some prices."""

    prices: Tensor
    experts: Tensor
    bound: float  # on the total of any routing: the dual, which the best prices minimise
    unit: float  # the typical gap to a token's next expert


def _choose(scores: Tensor, prices: Tensor, top_k: int, capacity: int) -> _Choice:
    best, experts = (scores - prices).topk(min(top_k + 1, len(prices)))
    gaps = best[:, -2:-1] - best[:, -1:]
    unit = float(gaps[(gaps > 0) & (gaps < HUGE / 2)].log().mean().exp().nan_to_num(1))
    bound = float(best[:, :top_k].double().sum() + capacity * prices.double().sum())
    return _Choice(prices, experts[:, :top_k], bound, unit)


def _balance(scores: Tensor, top_k: int, capacity_factor: float) -> Tensor:
    tokens, experts = scores.shape
    capacity = capacity_of(tokens, top_k, experts, capacity_factor)
    choice = _choose(scores, scores.new_zeros(experts), top_k, capacity)
    if _loads(choice.experts, experts).max() <= capacity:
        return choice.experts
    # What all tokens like about an expert becomes its price, above that of the last one that is needed.
    means = scores[:: max(1, tokens // SAMPLE)].mean(0)
    prices = means - means.topk(min(experts, math.ceil(tokens * top_k / capacity))).values[-1]
    evened = _choose(scores, prices.clamp(0, min(MOST_PRICE * choice.unit, HUGE)), top_k, capacity)
    choice = evened if evened.bound < choice.bound else choice
    found = _follow_loads(scores, choice, capacity)
    return _shed(scores, found.prices, found.experts, capacity, choice.unit)


def _follow_loads(scores: Tensor, kept: _Choice, capacity: int) -> _Choice:
    """Move each price by the log of its expert's load, with a gain that grows until that changes sign.

    The experts that have room at a price of 0 move as one, against the rest. A step that raises the bound is
    taken again at half the length.
    """
    choice, top_k, last = kept, kept.experts.shape[1], scores.new_zeros(len(kept.prices) + 1)
    unit, most = kept.unit, min(MOST_PRICE * kept.unit, HUGE)
    gains, few = torch.full_like(last, 0.7 * top_k * unit), 2 * FEW * kept.experts.numel()
    for at in range(PRICE_ROUNDS + 1):
        if choice.bound <= kept.bound:
            kept, loads = choice, _loads(choice.experts, len(choice.prices))
            is_free = (kept.prices == 0) & (loads < capacity)
            excess = (loads - capacity).masked_fill_(is_free, 0)
            if excess.abs().sum() <= few and -(kept.prices * excess).sum() <= few * top_k * unit:
                break
            held = loads[is_free].sum(0, keepdim=True)
            wanted = (held + excess.sum() * is_free.any()).clamp(min=0)
            have = torch.cat([excess + capacity, held]).float()
            want = torch.cat([torch.full_like(excess, capacity), wanted]).float()
            pulls = ((have + 0.5) / (want + 0.5)).log().clamp(-2, 2)
            gains = torch.where(
                pulls * last > 0, 1.3 * gains, torch.where(pulls * last < 0, 0.7 * gains, gains)
            )
            last = pulls
        else:
            gains = gains / 2
        if at < PRICE_ROUNDS:
            steps = gains * last
            prices = (kept.prices + steps[:-1] - steps[-1]).nan_to_num(0).clamp(0, most)
            prices.masked_fill_(is_free, 0)
            choice = _choose(scores, prices - prices.min(), top_k, capacity)
    return kept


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
