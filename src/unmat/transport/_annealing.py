"""How a solve with a tolerance chooses its ε and its momentum. ``_cuda/annealing.cuh`` has the same rules.

The functions take numbers, or tensors of them. docs/transport-design.md gives the reasons.
Anderson's method and L-BFGS would save about a quarter of the rounds, but need ten vectors and as many sums a
round, for which the small kernels have no room.
"""

from typing import Any

COOLING, HEATING, MOST_LEVELS = 4, 2, 10  # ε is COOLING ** level times the caller's
FIRST_ROUNDS, ROUNDS_A_LEVEL = 3, 16
# A level above 0 ends at so many tolerances, where a tolerance counts as at least LEAST_TOLERANCE.
SINKHORN_GOAL, ASCENT_GOAL, LEAST_TOLERANCE = 4.0, 0.5, 2.5e-4
SINKHORN_PATIENCE, ASCENT_PATIENCE = 8, 100
SLOW, SETBACK = 0.45, 2  # ratios of a round's error to the last one's
MOST_ERROR = 2.001  # Only a relaxed plan with far too much mass has more.
OVERSHOOT, MOST_PULL = 0.8, 30.0


def judge_round(error: Any, last_error: Any, was_pushed: Any) -> tuple[Any, Any]:
    """Return whether to take Sinkhorn's last push back, and whether its plain steps would be too slow."""
    is_setback = was_pushed & (error > SETBACK * last_error)
    return is_setback, (is_setback == 0) & (error > SLOW * last_error)


def change_of_level(
    level: Any, age: Any, may_heat: Any, error: Any, tolerance: float, rounds_left: int, quadratic: bool
) -> Any:
    """Return −1, 0 or ``HEATING`` after ``age`` rounds at a level.

    ε rises while the error falls more slowly than 1 / age², and then falls as each level is solved.
    """
    goal = (ASCENT_GOAL if quadratic else SINKHORN_GOAL) * max(tolerance, LEAST_TOLERANCE)
    patience = ASCENT_PATIENCE if quadratic else SINKHORN_PATIENCE
    cools = (level > 0) & ((error < goal) | (age * level >= rounds_left))
    lags = (age >= FIRST_ROUNDS) & (error > goal) & (error * age * age > patience)
    has_room = (level < MOST_LEVELS) & (ROUNDS_A_LEVEL * (level + HEATING) <= rounds_left)
    return HEATING * (may_heat & lags & has_room & (cools == 0)) - 1 * cools
