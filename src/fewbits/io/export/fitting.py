"""Making a recipe, or a model that is quantized already, fit a kind of file."""

import glob
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fewbits.algorithms.methods import quantize_under, shared_outer_scale
from fewbits.errors import InputError
from fewbits.modules import meta_model
from fewbits.io.export.target import Target, exact_values, input_width, is_wide_float, scaled_weight
from fewbits.quantization.packing import as_weight
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe, is_named
from fewbits.modules.parameters import Slot, slots
from fewbits.tensors.core.tensor import Tensor


class Fitted(NamedTuple):
    recipe: Recipe  # with an override for each weight that has to stay a float
    reasons: dict[str, str]  # why each does, by its name


def fit_recipe(target: Target, skeleton: Any, recipe: Recipe, free: set[str]) -> Fitted:
    """Raises if the recipe asks for what `target` cannot hold.

    free: the names of the weights whose formats a budget is to choose.
    """
    members = [slot for slot in slots(skeleton) if slot.role]
    formats = {slot: None if slot.name in free else slot.format_in(recipe) for slot in members}
    packed = {slot: f for slot, f in formats.items() if f and not is_wide_float(f)}
    reasons = _structural_reasons(target, skeleton, recipe, packed, free)
    packed = {slot: format for slot, format in packed.items() if slot.name not in reasons}
    reasons |= _width_reasons(target, recipe, packed)

    for family in _families(target, members):
        if floats := [slot.name for slot in family if slot.name in reasons]:
            for slot in family:
                if not is_named(recipe, slot.names) and (slot in packed or slot.name in free):
                    reasons.setdefault(slot.name, reasons[floats[0]])
        _require_alike(target, family, formats, free, reasons)
    if not free:
        compute = recipe.compute if isinstance(recipe.compute, Format) else None
        target.review({s: f for s, f in packed.items() if s.name not in reasons}, compute)
    _warn_if_mostly_floats(members, reasons)
    kept = {glob.escape(slot.names[0]): None for slot in members if slot.name in reasons}
    return Fitted(replace(recipe, overrides={**kept, **recipe.overrides}), reasons)


def _structural_reasons(
    target: Target, skeleton: Any, recipe: Recipe, packed: dict[Slot, Format], free: set[str]
) -> dict[str, str]:
    obstacles = target.obstacles(skeleton)
    reasons = {name: obstacle.reason for name, obstacle in obstacles.items() if name in free}
    for slot, format in packed.items():
        if (obstacle := obstacles.get(slot.name)) is None:
            continue
        if not is_named(recipe, slot.names) and slot.role == "weights":
            reasons[slot.name] = obstacle.reason
        elif not obstacle.yields_to_override:
            raise _not_held(target, slot, f"{format}: {obstacle.reason}", as_format("bfloat16"))
    return reasons


def _width_reasons(target: Target, recipe: Recipe, packed: dict[Slot, Format]) -> dict[str, str]:
    """A few weights whose rows are not whole groups stay floats. For most, that is an error."""
    unheld = {s: f for s, f in packed.items() if not target.holds(f, input_width(s))}
    is_most = 2 * _elements([*unheld]) > _elements([*packed])
    reasons = {}
    for slot, format in unheld.items():
        group = format.block[1]
        if is_most or is_named(recipe, slot.names) or not (group and target.holds(format, group)):
            raise _not_held(target, slot, str(format), target.nearest(format, input_width(slot)))
        reasons[slot.name] = f"{target.name} needs rows of whole groups of {group}"
    return reasons


def _not_held(target: Target, slot: Slot, wanted: str, nearest: Format) -> InputError:
    return InputError(
        f"{target.name} cannot hold {slot.name} in {wanted}; "
        f"the nearest format that it can is {nearest}"
    )


def _require_alike(
    target: Target,
    family: list[Slot],
    formats: dict[Slot, Format | None],
    free: set[str],
    reasons: dict[str, str],
) -> None:
    def storage(slot: Slot) -> tuple[object, str]:
        if slot.name in free and slot.name not in reasons:
            return ..., "left to the budget"
        format = None if slot.name in reasons else formats[slot]
        return target.scheme(format), str(format or "a float")

    first, *others = family
    for other in others:
        if storage(other)[0] != storage(first)[0]:
            raise InputError(
                f"vLLM joins {first.name} ({storage(first)[1]}) with {other.name} "
                f"({storage(other)[1]}), and needs them in one format; give them the same override"
            )


def _warn_if_mostly_floats(members: list[Slot], reasons: dict[str, str]) -> None:
    weights = [slot for slot in members if slot.role == "weights"]
    floats = [slot for slot in weights if slot.name in reasons]
    if 2 * _elements(floats) > _elements(weights):
        largest = max(floats, key=lambda slot: slot.parameter.numel())
        warnings.warn(
            f"{_elements(floats) / _elements(weights):.0%} of the weights stay floats, such as "
            f"{largest.name}: {reasons[largest.name]}",
            stacklevel=2,
        )


def _elements(members: list[Slot]) -> int:
    return sum(slot.parameter.numel() for slot in members)


def _families(target: Target, members: list[Slot]) -> list[list[Slot]]:
    families = defaultdict(list)
    for slot in members:
        families[target.family(slot)].append(slot)
    return [*families.values()]


@dataclass(frozen=True)
class Requantized:
    name: str
    before: Format
    after: Format
    error: float  # relative to the values that it had


def make_exact(target: Target, model: Any, may_requantize: bool) -> list[Requantized]:
    """Afterwards `target` can store every value. What it does not pack is decoded."""
    obstacles, changes = target.obstacles(meta_model.skeleton_like(model)), []
    for family in _families(target, [slot for slot in slots(model) if slot.role]):
        is_mixed = len({scaled_weight(slot) is None for slot in family}) > 1
        if is_mixed or any(slot.name in obstacles for slot in family):
            for slot in filter(lambda slot: scaled_weight(slot) is not None, family):
                slot.set(exact_values(slot.parameter))
        elif flaw := target.flaw(family):
            changes += _requantize(target, family, flaw, may_requantize)
    names = {change.name for change in changes}
    target.settle([slot for slot in slots(model) if slot.name in names])
    packed = (slot for slot in slots(model) if isinstance(slot.parameter, Tensor))
    target.review({slot: slot.parameter.format for slot in packed}, None)  # type: ignore[attr-defined]
    return changes


def _requantize(target: Target, family: list[Slot], flaw: str, may: bool) -> list[Requantized]:
    weights = {slot: w for slot in family if isinstance(w := slot.parameter, Tensor)}
    widest = max((weight.format for weight in weights.values()), key=lambda f: f.dtype.bits)
    cols = input_width(family[0])
    format = widest if target.holds(widest, cols) else target.nearest(widest, cols)
    if not may:
        raise InputError(
            f"{target.name} cannot hold the values of {family[0].name} ({flaw}); "
            f"the nearest format is {format}. Pass --requantize to round them again, or "
            f"quantize the original with --to {target.name}"
        )
    values = {slot: exact_values(weight) for slot, weight in weights.items()}
    outer_scale, changes = shared_outer_scale(values.values(), format), []
    for slot, weight in weights.items():
        again = quantize_under(outer_scale, values[slot], format, "search")
        error = (again.dequantize() - values[slot]).norm() / values[slot].norm().clamp(min=1e-30)
        changes.append(Requantized(slot.name, weight.format, format, float(error)))
        slot.set(as_weight(again, weight._dtype, weight._arithmetic))
    return changes
