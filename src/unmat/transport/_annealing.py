"""How a solve with a tolerance chooses its ε and its momentum. ``_cuda/annealing.cuh`` has the same rules.

docs/transport-design.md gives the reasons.
"""

from typing import Any

COOLING, HEATING, MOST_LEVELS = (
    4,
    2,
    10,
)  # ε is COOLING ** level times the caller's. It rises two levels at once.
FIRST_ROUNDS, ROUNDS_A_LEVEL = 3, 16
GOAL, LEAST_GOAL = 4, 1e-3  # A level above 0 ends at GOAL tolerances.
PATIENCE = {False: 8, True: 100}  # by whether the method is dual ascent
SLOW = 0.4  # While the error falls to less than this share in a round, momentum would only hinder.
OVERSHOOT, MOST_PULL = 0.8, 30.0


def change_of_level(
    level: Any, age: Any, has_cooled: Any, error: Any, tolerance: float, rounds_left: int, patience: int
) -> Any:
    """Return −1, 0 or ``HEATING`` after ``age`` rounds at a level, for numbers or for tensors of them.

    ε rises while the error falls more slowly than 1 / age², and then falls as each level is solved.
    """
    goal = max(GOAL * tolerance, LEAST_GOAL)
    cools = (level > 0) & ((error < goal) | (age * level >= rounds_left))
    is_slow = (age >= FIRST_ROUNDS) & (error > goal) & (error * age * age > patience)
    has_room = (level < MOST_LEVELS) & (ROUNDS_A_LEVEL * (level + HEATING) <= rounds_left)
    return HEATING * (is_slow & has_room & (has_cooled == 0) & (cools == 0)) - 1 * cools
