"""`fewbits compare`: size, loss and speed of several formats, side by side."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fewbits.cli import options
from fewbits.cli.render.terminal import console, print_json, working
from fewbits.cli.samples import SampleOptions
from fewbits.cli.tasks import TaskOptions
from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.choices import as_method
from fewbits.numeric.formats import as_format
from fewbits.numeric.recipes import Recipe, read_settings
from fewbits.utils.files import staged

USUAL = "float32", "tf32", "bf16", "fp16", "e4m3", "e5m2", "int8", "int4", "nf4", "mxfp4"


def compare(
    model: options.Model,
    candidates: Annotated[
        list[str] | None,
        Argument(
            metavar="FORMAT|RECIPE|FOLDER",
            help=f"Formats, recipes, saved models, GGUF files. Default: {', '.join(USUAL)}.",
            show_default=False,
        ),
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML report.")] = None,
    embeddings: options.Embeddings = None,
    compute: options.Compute = None,
    accumulate: options.Accumulate = None,
    activations: options.Activations = None,
    kv_cache: options.KvCache = None,
    method: options.Method = "search",
    *,
    data: SampleOptions,
    task_options: TaskOptions,
    device: options.Device = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the report.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compare formats by size, loss and speed, and mark those that another one beats.

    The options that give types apply to formats and recipes; a saved model runs as it was saved.
    """
    from fewbits.checkpoints.sources import check_source, located

    given = options.RecipeOptions(None, embeddings, compute, accumulate, activations, kv_cache)
    sources = {name: _source(name, given) for name in candidates or USUAL}
    method = as_method(method)
    if data.calibration and method == "nearest":
        raise InputError("--method nearest uses no calibration; drop one of the two options")
    samples, wanted = data.read(), task_options.read()
    if html:
        if html.is_dir():
            raise IsADirectoryError(f"{html} is a folder; give the page a file name")
        options.check_writable(html, overwrite)
    check_source(model := located(model))

    from fewbits.cli.render import ranking
    from fewbits.cli.render.page import as_page
    from fewbits.workflows import compare
    from fewbits.workflows.exam import Exam
    from fewbits.workflows.source_model import SourceModel

    with working() as run_context:
        source_model = SourceModel(model, samples, method, device, data.stream)
        for name, source in sources.items():
            is_file = Path(name).is_file()
            if isinstance(source, Recipe) and is_file and "weights" not in read_settings(name):
                sources[name] = options.with_default_weights(
                    source, source_model.skeleton, source_model.is_causal
                )
        exam = Exam(source_model, wanted) if wanted else None
        result = compare.compare(source_model, sources, html is not None, run_context, exam)
    if not run_context.ranks.is_first:
        return
    if as_json:
        print_json(ranking.as_document(result))
    else:
        console().print(ranking.as_screen(result, data.name))
    if html:
        with staged(html, overwrite) as temporary:
            temporary.write_text(as_page(result, data.name), encoding="utf-8")


def _source(name: str, given: options.RecipeOptions) -> Recipe | str:
    """Interprets a candidate as a saved model or a recipe file if one exists or else a format."""
    from fewbits.checkpoints.sources import check_source, is_gguf, located

    path = Path(name)
    has_weights = path.suffix.lower() in (".gguf", ".safetensors") or is_gguf(path)
    if not has_weights and (path.suffix.lower() == ".toml" or path.is_file()):
        return replace(given, recipe_file=path).recipe()
    if has_weights or path.is_dir() or "@" in name or "/" in name.partition("residual=")[0]:
        check_source(name := located(name))
        return name
    try:
        format = as_format(name)
    except InputError as error:
        raise InputError(f"{error}; nor is there a file or a folder of that name") from None
    own: dict[str, Any] = {"weights": name}
    if not format.is_scaled and format.dtype.bits >= 16:
        own["embeddings"] = name
    if format.dtype == dtypes.tf32:  # People mean its arithmetic, not its storage.
        own["compute"] = name
    return options.RecipeOptions(**own | given.types).recipe()
