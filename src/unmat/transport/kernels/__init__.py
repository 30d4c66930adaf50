"""Device code of the transport solvers. Private."""
