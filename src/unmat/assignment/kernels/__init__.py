"""Device code of the assignment solvers. Private."""
