"""`fewbits quantize`: the main job."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Option

from fewbits.cli import options
from fewbits.cli.terminal import console, print_json, quiet_libraries, track
from fewbits.numeric.methods import as_method


def quantize(
    model: options.Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="The new folder to save to.")
    ],
    weights: options.Weights = None,
    embeddings: options.Embeddings = None,
    compute: options.Compute = None,
    accumulate: options.Accumulate = None,
    activations: options.Activations = None,
    kv_cache: options.KvCache = None,
    recipe_file: options.RecipeFile = None,
    method: options.Method = "search",
    calibration: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text that guides the search. Default: the model writes some."),
    ] = None,
    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text to measure the loss on. Default: a short mixed text."),
    ] = None,
    context: Annotated[
        int | None, Option(min=2, metavar="N", help="Tokens in a window. Default: 512.")
    ] = None,
    max_tokens: Annotated[
        int, Option(min=2, metavar="N", help="The most tokens to measure the loss on.")
    ] = 4096,
    device: options.Device = "cpu",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model that fewbits saved there before.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Make a model smaller and faster, save it, and say what was lost."""
    from fewbits.checkpoints.sources import check_source

    recipe = options.build_recipe(
        recipe_file,
        weights=weights,
        embeddings=embeddings,
        compute=compute,
        accumulate=accumulate,
        activations=activations,
        kv_cache=kv_cache,
    )
    method = as_method(method)
    texts = _read_texts(text, calibration, method)
    _check_output(output, overwrite)
    check_source(model)

    from fewbits.cli.summary import as_document, as_screen
    from fewbits.models.job import Job

    with quiet_libraries():
        job = Job(model, recipe, method, *texts, context, max_tokens, device)
        outcome = job.run(output, overwrite, track)
    text_name = "the built-in text" if text is None else text.name
    if as_json:
        print_json(as_document(outcome))
    else:
        console().print(as_screen(outcome, text_name))


def _read_texts(text: Path | None, calibration: Path | None, method: str) -> tuple[str, str | None]:
    if calibration and method == "nearest":
        raise ValueError("--method nearest uses no calibration; drop one of the two options")
    built_in = files("fewbits.cli") / "mixed_text.txt"
    evaluation = options.read_text(text) if text else built_in.read_text(encoding="utf-8")
    guide = options.read_text(calibration) if calibration else None
    if guide and (guide.startswith(evaluation.rstrip()) or evaluation.startswith(guide.rstrip())):
        raise ValueError(
            "the calibration text is the evaluation text, which would flatter the result; "
            "give another file"
        )
    return evaluation, guide


def _check_output(output: Path, overwrite: bool) -> None:
    from fewbits.checkpoints.sources import require_replaceable

    if os.path.lexists(output) and not overwrite:
        raise FileExistsError(f"{output} exists; choose another name, or pass --overwrite")
    require_replaceable(output)
    parent = next(folder for folder in output.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot make {output}: {parent} is not a folder you can write to")
