"""Exact and regularised optimal transport on stored or implicit costs, and balanced expert routing."""

from ._barycenter import barycenter
from ._divergence import sinkhorn_divergence
from ._epsilon import epsilon_schedule
from ._exact import emd, emd_implicit
from ._exact_result import ExactTransport
from ._gromov import gromov_wasserstein
from ._result import Transport
from ._route import Routing, route
from ._solve import dual_ascent, dual_ascent_implicit, sinkhorn, sinkhorn_implicit

__all__ = [
    "ExactTransport",
    "Routing",
    "Transport",
    "barycenter",
    "dual_ascent",
    "dual_ascent_implicit",
    "emd",
    "emd_implicit",
    "epsilon_schedule",
    "gromov_wasserstein",
    "route",
    "sinkhorn",
    "sinkhorn_divergence",
    "sinkhorn_implicit",
]
