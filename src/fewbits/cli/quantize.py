"""`fewbits quantize`: the main job."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fewbits.cli import options, samples
from fewbits.cli.terminal import complain, console, print_json, working
from fewbits.numeric.budgets import as_budget
from fewbits.numeric.methods import as_method


def quantize(
    model: options.Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="The new folder to save to.")
    ],
    size: Annotated[
        str | None,
        Option(
            "--size", metavar="SIZE", help="Choose the formats that lose least within, say, 90MB."
        ),
    ] = None,
    bits: Annotated[
        float | None, Option(metavar="N", help="The same, within so many bits a weight.")
    ] = None,
    max_kl: Annotated[
        float | None,
        Option(metavar="KL", help="Choose the smallest model that loses no more than, say, 0.02."),
    ] = None,
    weights: options.Weights = None,
    embeddings: options.Embeddings = None,
    compute: options.Compute = None,
    accumulate: options.Accumulate = None,
    activations: options.Activations = None,
    kv_cache: options.KvCache = None,
    recipe_file: options.RecipeFile = None,
    method: options.BestMethod = None,
    calibration: samples.Calibration = None,
    calibration_tokens: samples.CalibrationTokens = None,
    text: samples.Text = None,
    inputs: samples.Inputs = None,
    context: samples.Context = None,
    max_tokens: samples.MaxTokens = 4096,
    stream: samples.Stream = None,
    device: options.Device = "cpu",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model that fewbits saved there before.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Make a model smaller and faster, save it, and say what was lost.

    If it is cut short, the same command carries on from the last finished block.
    """
    from fewbits.checkpoints.sources import check_source

    budget = as_budget(size, bits, max_kl)
    if budget and weights:
        raise ValueError("a budget chooses the weights' formats; leave --weights out")
    recipe = options.build_recipe(
        recipe_file,
        weights=weights,
        embeddings=embeddings,
        compute=compute,
        accumulate=accumulate,
        activations=activations,
        kv_cache=kv_cache,
    )
    method = None if method is None else as_method(method)
    if calibration and method == "nearest" and not budget:
        raise ValueError("--method nearest uses no calibration; drop one of the two options")
    given = samples.read_samples(text, inputs, calibration)
    _check_output(output, overwrite)
    check_source(model)

    from fewbits.cli.summary import as_document, as_screen
    from fewbits.models.job import Job
    from fewbits.models.subject import Samples, Subject
    from fewbits.models.worker import journal_of

    with working() as worker:
        sampled = Samples(*given, context, max_tokens, calibration_tokens)
        subject = Subject(model, sampled, method, device, stream)
        job = Job(subject, recipe, budget, embeddings is not None)
        if worker.ranks.is_first and journal_of(output).exists():
            complain(f"using what fits of the unfinished work in {journal_of(output)}", "resuming")
        outcome = job.run(output, overwrite, worker)
    if outcome and as_json:
        print_json(as_document(outcome))
    elif outcome:
        console().print(as_screen(outcome, samples.name_of(text, inputs)))


def _check_output(output: Path, overwrite: bool) -> None:
    from fewbits.checkpoints.sources import require_replaceable

    options.check_writable(output, overwrite)
    require_replaceable(output)
