import json

import pytest

import fewbits as fb
from fewbits.cli.main import main
from fewbits.numeric.dtypes import BUILT_IN


@pytest.fixture
def show(capsys):
    def show(*arguments):
        return main(["show", *map(str, arguments)]), *capsys.readouterr()

    return show


def test_one_dtype(show):
    status, out, _ = show("E4M3", 0.3, -1000)
    assert status == 0
    for fact in (
        "s eeee mmm",
        "-448 to 448",
        "2^-9",
        "0 0101 010",
        "0.3125",
        "0.0125",
        "out of range",
    ):
        assert fact in out


def test_the_table_lists_every_dtype(show):
    assert [line.split()[0] for line in show()[1].splitlines()[1:]] == [*BUILT_IN]


@pytest.mark.parametrize("name", [*BUILT_IN, "float8_e3m4"])
def test_nearest_values_are_casts(show, name):
    numbers = [0.0, -0.0, 0.3, -2.5, 3.5, 1e-7, -1e9, 70000.0, float("inf")]
    assert show(name, *numbers)[0] == 0
    document = json.loads(show(name, *numbers, "--json")[1])
    ours = [str(float(row["nearest"])) for row in document["values"]]
    assert ours == [str(float(value)) for value in fb.cast(numbers, name).tolist()]


def test_a_typed_number_is_rounded_once(show):
    rows = json.loads(show("bf16", "1.00390625000000000000000001", "1/3", "--json")[1])["values"]
    assert [row["nearest"] for row in rows] == [1.0078125, 0.333984375]


@pytest.mark.parametrize("dtype", [[], ["nf4"], ["fp64"], ["bool"]])
def test_a_plot_is_never_overwritten_unasked(show, tmp_path, dtype):
    path = tmp_path / "plot.PNG"
    assert show(*dtype, "--plot", path)[0] == 0
    assert path.read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in show("--plot", path)[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("int4:g32", "has scaling"),
        ("fp9", "did you mean"),
        ("fp8 1,5", "not a number"),
        ("fp8 1/0", "not a number"),
        ("fp4 nan", "no NaN"),
        ("fp8 --plto x", "no such option"),
        ("--plot picture", ".png"),
    ],
)
def test_a_mistake_is_one_line(show, arguments, cause):
    status, out, err = show(*arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
