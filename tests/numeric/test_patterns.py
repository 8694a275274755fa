"""Overrides match as fnmatch says, without trying each of them on each name."""

import fnmatch
import random
from unittest import mock

import pytest
from torch import nn

import fewbits as fb
from fewbits.numeric import names, patterns
from fewbits.numeric.recipes import dead_overrides, format_for


def test_they_match_as_fnmatch_does():
    chance = random.Random(0)

    def texts(letters, count):
        return [*{"".join(chance.choices(letters, k=chance.randint(1, 5))) for _ in range(count)}]

    modules, given = sorted(texts("ab.[]", 300)), sorted(texts("ab.*?[]!-", 600))
    chance.shuffle(given)
    recipe = fb.Recipe(overrides={each: f"int8:g{i + 1}" for i, each in enumerate(given)})
    matching = {name: [p for p in given if fnmatch.fnmatchcase(name, p)] for name in modules}
    for name, found in matching.items():
        assert format_for(recipe, [name], False) == recipe.overrides[found[-1]]
    assert dead_overrides(recipe, modules) == [
        p for p in given if not any(p in found for found in matching.values())
    ]


def test_too_many_wildcards_are_refused_but_not_as_many_names():
    with pytest.raises(ValueError, match=r"50,000 overrides have wildcards, and at most 4,096"):
        fb.Recipe(overrides={f"*.x{i}": "int8" for i in range(50_000)})
    modules = [f"layers.{i}" for i in range(50_000)]
    recipe = fb.Recipe(overrides=dict.fromkeys(modules, "int8"))
    with mock.patch.object(patterns, "fnmatchcase", side_effect=AssertionError):
        assert {format_for(recipe, [name], False) for name in modules} == {fb.Format("int8")}


def test_a_dead_pattern_among_many_is_found_without_trying_the_others():
    model = nn.ModuleDict({f"proj{i}": nn.Linear(2, 2) for i in range(20)})
    recipe = fb.Recipe(overrides={f"*.porj{i}": "int8" for i in range(4096)})
    with (
        mock.patch.object(patterns, "fnmatchcase", side_effect=AssertionError),
        pytest.raises(ValueError, match=r"'\*.porj0' matches no module.*did you mean 'proj0'"),
    ):
        fb.quantize_model(model, recipe)


def test_the_nearest_of_many_names_is_suggested():
    modules = [f"layers.{i}.experts.{j}.up_proj" for i in range(60) for j in range(256)]
    hint = names.did_you_mean("layers.41.expert.207.up_proj", modules)
    assert hint.startswith("; did you mean 'layers.41.experts.207.up_proj'")


@pytest.mark.parametrize(("pattern", "message"), [(3, "module's name"), ("*a" * 600, "1,024")])
def test_a_strange_pattern_is_refused(pattern, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.Recipe(overrides={pattern: "int8"})
