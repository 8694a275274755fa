"""What is public stays working for good. interface.txt may gain names and arguments, but lose none.

To record an addition: python tests/project/test_interface.py > tests/interface.txt
"""

import dataclasses
import inspect
from importlib.resources import files
from pathlib import Path

import torch
import typer.main

import fewbits as fb
import fewbits.hf
from fewbits.cli.main import application
from fewbits.evaluation.report import Report
from fewbits.training.ranges import Range, RangeReport


def signature(function):
    def bare(parameter):
        default = parameter.default
        default = default.__name__ if inspect.isfunction(default) else default
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([*map(bare, inspect.signature(function).parameters.values())]))


def members(name, kind):
    """Those that fewbits adds to the classes that it builds on."""
    own = [each for each in kind.__mro__ if each.__module__.startswith("fewbits")]
    inherited = {key for each in kind.__mro__ if each not in own for key in vars(each)}
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for key in sorted({*fields, *(key for each in own for key in vars(each))} - inherited):
        if not key.startswith(("_", "fsdp_")):
            value = getattr(kind, key, None)
            is_called = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{key}{signature(value) if is_called else ''}"


def interface():
    for module in fb, fb.training, fewbits.hf:
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            is_made_by_users = callable(value) and value not in (fb.DType, fb.Tensor)
            yield name + (signature(value) if is_made_by_users else "")
            yield from members(name, value) if inspect.isclass(value) else ()
    results = {"a float dtype": type(fb.float16), "a report": Report, "a range report": RangeReport}
    for name, kind in (results | {"a range": Range}).items():
        yield from members(f"<{name}>", kind)
    for name, command in typer.main.get_command(application()).commands.items():
        for parameter in command.params:
            flags = " ".join(parameter.opts + parameter.secondary_opts)
            yield f"fewbits {name} {flags} = {parameter.default}"


def test_the_public_names_signatures_and_flags_are_as_recorded():
    assert [*interface()] == (Path(__file__).parents[1] / "interface.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    assert set(dir(fb)) == {*fb.__all__, "bool", "training"}
    assert fb.bool == fb.as_dtype(torch.bool)


def test_the_package_says_that_it_is_typed():
    assert (files("fewbits") / "py.typed").is_file()


if __name__ == "__main__":
    print(*interface(), sep="\n")
