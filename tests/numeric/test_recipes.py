import pytest

import fewbits as fb

TOML = """weights = "nf4"
compute = "fp32"

[overrides]
"*.down_proj" = "int8:g32"
"*.0.*" = "none"
"""
RECIPE = fb.Recipe("nf4", compute="fp32", overrides={"*.down_proj": "int8:g32", "*.0.*": None})


def test_defaults():
    recipe = fb.Recipe()
    assert (str(recipe.weights), str(recipe.embeddings)) == ("int4:g32", "int8:g32")
    assert recipe.compute == "auto"


@pytest.mark.parametrize(
    "text",
    [
        TOML,
        TOML.replace("\n", "\r\n"),
        "\ufeff" + TOML,
        "\n\n" + TOML.replace("\n", "\n\n"),
        TOML.replace("weights", "Weights").replace("nf4", "NF4").replace("overrides", "OVERRIDES"),
    ],
    ids=["clean", "crlf", "bom", "blank lines", "letter case"],
)
def test_load(tmp_path, text):
    (tmp_path / "r.toml").write_bytes(text.encode())
    assert fb.Recipe.load(tmp_path / "r.toml") == RECIPE


def test_save_keeps_order_and_never_overwrites_unasked(tmp_path):
    path = tmp_path / "r.toml"
    RECIPE.save(path)
    with pytest.raises(FileExistsError):
        fb.Recipe().save(path)
    assert [*fb.Recipe.load(path).overrides.items()] == [*RECIPE.overrides.items()]
    fb.Recipe().save(path, overwrite=True)
    assert fb.Recipe.load(path) == fb.Recipe()
    assert [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'weight = "int4"', "did you mean 'weights'"),
        (b"weights = int4", "line 1"),
        ('\nweights =\xa0"int4"\n'.encode(), r"line 2.*weights =\\xa0"),
        (b'compute = "fp32"\nweights = "int4', 'weights = "int4'),
        (b"# to do\n", "sets nothing"),
        (b"weights = 4", "weights: expected a dtype"),
        (b'weights = "uint4"', "no negative values"),
        (b'activations = "int8"', "set compute"),
        (b'compute = "int8:none"', "compute is a float"),
        (b'[overrides]\nmodel.head = "int8"', "quote a name"),
        ('weights = "int4"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(ValueError, match=rf"r\.toml.*{cause}"):
        fb.Recipe.load(tmp_path / "r.toml")


def test_repr_can_be_typed_back():
    assert eval(repr(RECIPE), {"fewbits": fb}) == RECIPE


def test_the_order_of_overrides_tells_recipes_apart():
    wide, narrow = ("*_proj", "int8"), ("*.down_proj", "int3")
    one, other = (fb.Recipe(overrides=dict(pairs)) for pairs in ([wide, narrow], [narrow, wide]))
    assert one != other
    assert len({one, other, fb.Recipe(overrides=dict([wide, narrow]))}) == 2


@pytest.mark.parametrize("kind", ["fewbits", "gguf", "compressed-tensors", "float"])
def test_a_key_that_a_file_omits_means_what_the_omitted_option_means(quantize, tmp_path, kind):
    (tmp_path / "r.toml").write_text('[overrides]\n"*.down_proj" = "int8:g32"\n')
    common = "--json", "--to", kind, "--method", "nearest"
    by_file = quantize(*common, "--recipe", "r.toml")["recipe"]
    assert by_file.pop("overrides") == {"*.down_proj": "int8:g32"}
    # A GGUF for which nothing is named gets a budget.
    named = ("--embeddings", "int8:g32") if kind == "gguf" else ()
    assert by_file | {"overrides": {}} == quantize(*common, *named, output="other")["recipe"]


def test_a_budget_keeps_the_embeddings_that_a_file_sets(quantize, tmp_path):
    (tmp_path / "r.toml").write_text('embeddings = "int4:g64"')
    recipe = quantize("--json", "--recipe", "r.toml", "--bits", 7, "--method", "search")["recipe"]
    assert recipe["embeddings"] == "int4:g64"
