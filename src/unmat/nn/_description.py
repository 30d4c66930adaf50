"""What a file says of a model's converted modules, and how they are built again from that.

For each module's name there is its ``kind``, and:

- for a ``LatticeLinear``, ``in_features``, ``out_features`` and ``bits``;
- for an ``SKLinear``, the features, ``sketch_size`` and the ``frozen`` factors;
- for ``LatticeExperts`` or a ``LatticeEmbedding``, ``bits``;
- for a ``TiedLinear``, or an embedding that shares another's table, the name of that ``owner``.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from . import _dense
from ._converted import Converted
from ._embedding import LatticeEmbedding, TiedLinear
from ._experts import LatticeExperts, is_dense_experts, stack_names, stack_of
from ._quantized import LatticeLinear, Table
from ._sketched import SKLinear

Description = dict[str, Any]

_LINEAR: dict[str, type[LatticeLinear | SKLinear]] = {"SKLinear": SKLinear, "LatticeLinear": LatticeLinear}
_KINDS: dict[str, type[Converted]] = {
    **_LINEAR,
    **{kind.__name__: kind for kind in (LatticeExperts, LatticeEmbedding, TiedLinear)},
}


def converted_modules(model: nn.Module) -> dict[str, Converted]:
    """Return them under each of their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {
        name: part for name, part in modules if isinstance(part, Converted) and not isinstance(part, Table)
    }


def describe(model: nn.Module) -> dict[str, Description]:
    """Describe them."""
    converted = converted_modules(model)
    owners = {table: name for name, part in reversed(converted.items()) for table in part.children()}

    def settings(name: str, module: Any) -> Description:
        if isinstance(module, (LatticeLinear, SKLinear)):
            return {
                "in_features": module.in_features,
                "out_features": module.out_features,
                **module._settings(),
            }
        if isinstance(module, LatticeExperts):
            return {"bits": module.tables["down_proj"].bits}
        if module.table not in owners:
            raise ValueError(f"{name} shares the codes of an embedding that is outside the model")
        return (
            {"bits": module.table.bits}
            if module.table in module.children()
            else {"owner": owners[module.table]}
        )

    return {
        name: {
            "kind": next(kind for kind in _KINDS if isinstance(module, _KINDS[kind])),
            **settings(name, module),
        }
        for name, module in converted.items()
    }


def _empty(kind: type[Any], settings: Mapping[str, Any], weight: Tensor) -> Any:
    sizes = {"in_features": weight.shape[-1], "out_features": weight.shape[:-1].numel()}
    return kind._hollow({**settings, **sizes}, weight.dtype).to_empty(device=weight.device)


def _hollow(old: Any, wanted: Description, owner: Any) -> nn.Module | None:
    """Return None if that cannot stand in for the old module."""
    kind, is_embedding = (
        _KINDS[wanted["kind"]],
        isinstance(old, nn.Embedding) and not isinstance(old, Converted),
    )
    if kind is LatticeExperts and is_dense_experts(old):
        return LatticeExperts._of(
            old, {name: _empty(Table, wanted, stack_of(old, name)) for name in stack_names(old)}
        )
    if "owner" in wanted:
        if not (isinstance(owner, LatticeEmbedding) and (is_embedding or isinstance(old, nn.Linear))):
            return None
        tied = LatticeEmbedding._of(old, owner.table, False) if is_embedding else TiedLinear(old, owner.table)
        return tied if isinstance(tied, kind) and old.weight.shape == owner.weight.shape else None
    if kind is LatticeEmbedding and is_embedding:
        return LatticeEmbedding._of(old, _empty(Table, wanted, old.weight), True)
    if kind not in _LINEAR.values() or not _dense.is_dense(old):
        return None
    layer = _empty(kind, wanted, _dense.weight_of(old))
    is_alike = _dense.features_of(old) == (wanted["in_features"], wanted["out_features"])
    return layer._stand_in_for(old, True) if is_alike else None


def hollow_modules(model: nn.Module, described: Mapping[str, Description]) -> dict[str, nn.Module]:
    """Build the converted modules that the model lacks, with no values yet."""
    modules, present = dict(model.named_modules(remove_duplicate=False)), describe(model)
    built: dict[Any, nn.Module] = {}
    for name, wanted in sorted(described.items(), key=lambda item: "owner" in item[1]):
        if wanted["kind"] not in _KINDS:
            raise ValueError(f"it holds a {wanted['kind']}, which this release does not know. Upgrade unmat")
        old, sizes = modules.get(name), {key: value for key, value in wanted.items() if key != "frozen"}
        if old in built or sizes.items() <= present.get(name, {}).items():
            continue
        owner = modules.get(wanted.get("owner", name))
        if not name or old is None or (new := _hollow(old, wanted, built.get(owner, owner))) is None:
            found = "nothing" if old is None else f"{type(old).__name__}({old.extra_repr()})"
            stored = ", ".join(f"{key}={value}" for key, value in sizes.items() if key != "kind")
            raise ValueError(f"it has {wanted['kind']}({stored}) at {name!r}, where the model has {found}")
        built[old] = new
    return {name: built[module] for name, module in modules.items() if module in built}
