"""Making a recipe, or a model that is quantized already, fit a kind of file."""

import glob
import math
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fewbits.algorithms.methods import quantize_with_outer_scale, shared_outer_scale
from fewbits.errors import InputError
from fewbits.models.export.target import (
    Rearranged,
    Target,
    input_width,
    is_wide_float,
    scaled_weight,
)
from fewbits.modules import meta_model
from fewbits.modules.carried import carried_refs, keep_carried
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe, has_override
from fewbits.quantization.packing import with_order
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight, exact_values


class Fitted(NamedTuple):
    """A recipe that a kind of file can hold."""

    recipe: Recipe  # with an override for each weight that has to stay a float
    reasons: dict[str, str]  # the reason for each, by its name


def fit_recipe(target: Target, skeleton: Any, recipe: Recipe, free: set[str]) -> Fitted:
    """Adds overrides for the weights that must stay floats, or raises if the recipe cannot fit.

    free: The names of the weights whose formats a budget will choose.
    """
    target.check_recipe(recipe)
    members = [ref for ref in parameter_refs(skeleton) if ref.role]
    recipe, free = _with_rearranged(target, skeleton, recipe, free)
    recipe = _with_substitutes(target, skeleton, recipe, free)
    formats = {ref: None if ref.name in free else ref.format_in(recipe) for ref in members}
    packed = {ref: f for ref, f in formats.items() if f and not is_wide_float(f)}
    reasons = _structural_reasons(target, skeleton, recipe, packed, free)
    packed = {ref: format for ref, format in packed.items() if ref.name not in reasons}
    reasons |= _width_reasons(target, recipe, packed)

    for family in _families(target, members):
        if floats := [ref.name for ref in family if ref.name in reasons]:
            for ref in family:
                if not has_override(recipe, ref.names) and (ref in packed or ref.name in free):
                    reasons.setdefault(ref.name, reasons[floats[0]])
        _require_alike(target, family, formats, free, reasons)
    fixed = {ref: format for ref, format in packed.items() if ref.name not in reasons}
    if not free or any(format.is_scaled for format in fixed.values()):
        target.review(fixed, recipe.compute if isinstance(recipe.compute, Format) else None)
    _warn_if_mostly_floats(members, reasons)
    kept = {glob.escape(ref.names[0]): None for ref in members if ref.name in reasons}
    return Fitted(replace(recipe, overrides={**kept, **recipe.overrides}), reasons)


def _with_rearranged(
    target: Target, skeleton: Any, recipe: Recipe, free: set[str]
) -> tuple[Recipe, set[str]]:
    """Adds an override for each weight that the file packs in one format alone, and fixes it."""
    rearranged, added = target.rearranged(skeleton), {}
    for ref in parameter_refs(skeleton):
        only, asked = ref.name in rearranged and rearranged[ref.name].format, ref.format_in(recipe)
        if only and (ref.name in free or (asked and asked.is_scaled and asked != only)):
            if has_override(recipe, ref.names):
                raise _not_held(target, ref, str(asked), only)
            added[glob.escape(ref.names[0])], free = only, free - {ref.name}
    return replace(recipe, overrides={**added, **recipe.overrides}), free


def _with_substitutes(target: Target, skeleton: Any, recipe: Recipe, free: set[str]) -> Recipe:
    """Adds an override for each weight whose rows the file holds only in a related format."""
    changes, obstacles = {}, target.obstacles(skeleton)
    for ref in parameter_refs(skeleton):
        format = None if ref.name in free or ref.name in obstacles else ref.format_in(recipe)
        is_unheld = format and not target.holds(format, input_width(ref))
        if format and is_unheld and (other := target.substitute(format, input_width(ref))):
            changes[ref] = format, other
    if changes:
        ref, (format, other) = next(iter(changes.items()))
        more = f", and {len(changes) - 1} more weights likewise" if len(changes) > 1 else ""
        warnings.warn(
            f"{target.name} cannot hold the rows of {input_width(ref)} of {ref.name} in {format}, "
            f"so it gets {other}{more}",
            stacklevel=2,
        )
    added = {glob.escape(ref.names[0]): other for ref, (_, other) in changes.items()}
    kept = {pattern: each for pattern, each in recipe.overrides.items() if pattern not in added}
    return replace(recipe, overrides=kept | added)


def _structural_reasons(
    target: Target,
    skeleton: Any,
    recipe: Recipe,
    packed: dict[ParameterRef, Format],
    free: set[str],
) -> dict[str, str]:
    """Finds the weights that stay floats because of their place in the model."""
    obstacles = target.obstacles(skeleton)
    reasons = {name: obstacle.reason for name, obstacle in obstacles.items() if name in free}
    for ref, format in packed.items():
        if (obstacle := obstacles.get(ref.name)) is None:
            continue
        is_covered = ref.role == "weights" or obstacle.covers_embeddings
        if not has_override(recipe, ref.names) and is_covered:
            reasons[ref.name] = obstacle.reason
        elif not obstacle.yields_to_override:
            raise _not_held(target, ref, f"{format}: {obstacle.reason}", as_format("bfloat16"))
    return reasons


def _width_reasons(
    target: Target, recipe: Recipe, packed: dict[ParameterRef, Format]
) -> dict[str, str]:
    """Finds the weights whose rows are not whole groups. It raises if most weights are such."""
    unheld = {s: f for s, f in packed.items() if not target.holds(f, input_width(s))}
    is_most = 2 * _elements([*unheld]) > _elements([*packed])
    reasons = {}
    for ref, format in unheld.items():
        group = format.block[1]
        if (
            is_most
            or has_override(recipe, ref.names)
            or not (group and target.holds(format, group))
        ):
            raise _not_held(target, ref, str(format), target.nearest(format, input_width(ref)))
        reasons[ref.name] = f"{target.name} needs rows of whole groups of {group}"
    return reasons


def _not_held(target: Target, ref: ParameterRef, wanted: str, nearest: Format) -> InputError:
    return InputError(
        f"{target.name} cannot hold {ref.name} in {wanted}; "
        f"the nearest format that it can is {nearest}"
    )


def _require_alike(
    target: Target,
    family: list[ParameterRef],
    formats: dict[ParameterRef, Format | None],
    free: set[str],
    reasons: dict[str, str],
) -> None:
    """Raises unless all the weights of a family would be stored in the same scheme."""

    def storage(ref: ParameterRef) -> tuple[object, str]:
        if ref.name in free and ref.name not in reasons:
            return ..., "left to the budget"
        format = None if ref.name in reasons else formats[ref]
        return target.scheme(format), str(format or "a float")

    first, *others = family
    for other in others:
        if storage(other)[0] != storage(first)[0]:
            raise InputError(
                f"{target.joiner} joins {first.name} ({storage(first)[1]}) with {other.name} "
                f"({storage(other)[1]}), and needs them in one format; give them the same override"
            )


def _warn_if_mostly_floats(members: list[ParameterRef], reasons: dict[str, str]) -> None:
    weights = [ref for ref in members if ref.role == "weights"]
    floats = [ref for ref in weights if ref.name in reasons]
    if 2 * _elements(floats) > _elements(weights):
        largest = max(floats, key=lambda ref: ref.parameter.numel())
        warnings.warn(
            f"{_elements(floats) / _elements(weights):.0%} of the weights stay floats, such as "
            f"{largest.name}: {reasons[largest.name]}",
            stacklevel=2,
        )


def use_runtime_arithmetic(target: Target, model: Any) -> None:
    """Makes the model multiply as the target's runtime will, so that its loss is measured so."""
    for ref in parameter_refs(model):
        if isinstance(weight := ref.parameter, Tensor) and ref.kind != "convolution":
            arithmetic = target.arithmetic(weight.format) or arithmetic_of(weight)
            if arithmetic is not arithmetic_of(weight):
                ref.set(as_weight(weight, weight.dtype, arithmetic))


def _elements(members: list[ParameterRef]) -> int:
    return sum(ref.parameter.numel() for ref in members)


def _families(target: Target, members: list[ParameterRef]) -> list[list[ParameterRef]]:
    families = defaultdict(list)
    for ref in members:
        families[target.family(ref)].append(ref)
    return [*families.values()]


@dataclass(frozen=True)
class Requantized:
    """A tensor that had to be rounded again for a kind of file."""

    name: str
    before: Format
    after: Format
    error: float  # relative to the values that it had


def make_exact(target: Target, model: Any, may_requantize: bool) -> list[Requantized]:
    """Changes the model until `target` can store all its values.

    Weights that the target does not pack are dequantized, which is exact. Others are quantized
    again if that is allowed, and those are returned.
    """
    skeleton, changes = meta_model.skeleton_like(model), []
    obstacles, rearranged = target.obstacles(skeleton), target.rearranged(skeleton)
    for family in _families(target, [ref for ref in parameter_refs(model) if ref.role]):
        is_mixed = len({scaled_weight(ref) is None for ref in family}) > 1
        if is_mixed or any(ref.name in obstacles for ref in family):
            for ref in filter(lambda ref: scaled_weight(ref) is not None, family):
                ref.set(exact_values(ref.parameter))
        elif family[0].name in rearranged:
            changes += _rearrange(target, family[0], rearranged[family[0].name], may_requantize)
        elif flaw := target.flaw(family):
            changes += _requantize(target, family, flaw, may_requantize)
    if may_requantize and target.packs_carried:  # Otherwise the file holds them as floats.
        for ref in (carried := carried_refs(model)):
            changes += _requantize(target, [ref], why, True) if (why := target.flaw([ref])) else []
        keep_carried(model, carried)
    names = {change.name for change in changes}
    carried = [ref for ref in carried_refs(model) if ref.name in names]
    target.settle([ref for ref in parameter_refs(model) if ref.name in names] + carried)
    keep_carried(model, carried)
    packed = (ref for ref in parameter_refs(model) if isinstance(ref.parameter, Tensor))
    target.review({ref: ref.parameter.format for ref in packed}, None)  # type: ignore[attr-defined]
    return changes


def _rearrange(target: Target, ref: ParameterRef, how: Rearranged, may: bool) -> list[Requantized]:
    """Rounds a weight again if the file would break up its groups, or else leaves it to floats."""
    weight = scaled_weight(ref)
    if weight is None or how.is_exact(ref.as_matrix(weight.detach())):  # type: ignore[arg-type]
        return []
    if may:
        return _requantize(target, [ref], "", may, how)
    warnings.warn(
        f"{target.name} breaks up the groups of {re.sub(r'[0-9]+', '*', ref.name)}, so it holds "
        "their values as floats; --requantize packs them",
        stacklevel=1,
    )
    ref.set(exact_values(weight))
    return []


def _requantize(
    target: Target, family: list[ParameterRef], flaw: str, may: bool, how: Rearranged | None = None
) -> list[Requantized]:
    weights = {ref: w for ref in family if isinstance(w := ref.parameter, Tensor)}
    widest = max((weight.format for weight in weights.values()), key=lambda f: f.dtype.bits)
    cols = math.gcd(*map(input_width, family))
    format = widest if target.holds(widest, cols) else target.nearest(widest, cols)
    format, order = (how.format or format, how.order) if how else (format, None)
    if not may:
        raise InputError(
            f"{target.name} cannot hold the values of {family[0].name} ({flaw}); "
            f"the nearest format is {format}. For the least loss, start from the original: "
            f"`fewbits quantize ORIGINAL --to {target.name} -o OUT`. Or pass --requantize to round "
            "these again"
        )
    values = {ref: ref.as_matrix(exact_values(weight)) for ref, weight in weights.items()}
    outer_scale, changes = shared_outer_scale(values.values(), format), []
    for ref, weight in weights.items():
        matrix = values[ref] if order is None else values[ref][:, order]
        again = with_order(quantize_with_outer_scale(outer_scale, matrix, format, "search"), order)
        error = (again.dequantize() - values[ref]).norm() / values[ref].norm().clamp(min=1e-30)
        changes.append(Requantized(ref.name, weight.format, format, float(error)))
        set_matrix(ref, again)
    return changes


def set_matrix(ref: ParameterRef, matrix: Tensor) -> None:
    """Replaces a packed weight's codes and scales, and keeps its device, dtype and arithmetic."""
    weight: Any = ref.parameter
    moved: Any = matrix.to(weight.device)
    ref.set(ref.from_matrix(as_weight(moved, weight.dtype, arithmetic_of(weight))))
