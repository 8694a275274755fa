"""`fewbits quantize`: the main job."""

from dataclasses import replace
from typing import Annotated

from typer import Context, Option

from fewbits.cli import options
from fewbits.cli.render.terminal import complain, console, in_words, print_json, working
from fewbits.cli.samples import SampleOptions
from fewbits.cli.tasks import TaskOptions
from fewbits.errors import InputError
from fewbits.numeric.budgets import as_budget
from fewbits.numeric.choices import as_effort, as_method


def quantize(
    command: Context,
    model: options.Model,
    output: options.Output,
    to: Annotated[
        str, Option(metavar="KIND", help=f"The kind of file: {', '.join(options.KINDS)}.")
    ] = "fewbits",
    like: options.Like = None,
    size: Annotated[
        str | None,
        Option(
            "--size",
            metavar="SIZE",
            help="Choose the formats that lose least within this size, which is bytes such as 90MB "
            f"or one of llama.cpp's names. Default: {options.DEFAULT_SIZES}.",
        ),
    ] = None,
    bits: Annotated[
        float | None, Option(metavar="N", help="Like --size, in bits per weight.")
    ] = None,
    max_kl: Annotated[
        float | None,
        Option(
            metavar="KL", help="Make the smallest model whose KL is at most this, such as 0.02."
        ),
    ] = None,
    *,
    given: options.RecipeOptions,
    effort: options.EffortName = "normal",
    method: options.BestMethod = None,
    distill: Annotated[
        bool | None,
        Option(
            "--distill/--no-distill",
            help="After rounding, tune scales, norms and biases to match the original's outputs. "
            "Default: with --effort best.",
        ),
    ] = None,
    data: SampleOptions,
    task_options: TaskOptions,
    device: options.Device = "cpu",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Make a model smaller and faster, save it, and say what was lost.

    After an interruption, the same command resumes from the last finished block.
    """
    from fewbits.checkpoints.outputs import recipe_file
    from fewbits.checkpoints.sources import check_source, located

    is_default = getattr(command.get_parameter_source("to"), "name", None) == "DEFAULT"
    budget = as_budget(size, bits, max_kl)
    kind = options.output_kind(None if is_default else to, like)
    like = options.like_source(like, output)
    if budget and kind == "float":
        raise InputError("floats have one size, so --to float takes no budget")
    if budget and given.weights:
        raise InputError("a budget chooses the weights' formats; leave --weights out")
    recipe, asked = given.recipe(kind), given.settings
    if budget and "weights" in asked:
        complain(f"the budget chooses the weights' formats, not {given.recipe_file}", "warning")
    if kind != "fewbits" and (recipe.accumulate or recipe.kv_cache not in (None, "auto")):
        raise InputError(
            f"a {kind} model leaves sums and the KV cache to its runtime; drop those options"
        )
    method = None if method is None else as_method(method)
    chosen_effort = as_effort(effort)
    distill = chosen_effort.distills if distill is None else distill
    if data.calibration and method == "nearest" and not (budget or distill):
        raise InputError("--method nearest uses no calibration; drop one of the two options")
    samples = replace(data.read(), effort=chosen_effort, distills=distill)
    wanted = task_options.read()
    options.check_output(output, kind, overwrite, model)
    if budget and kind == "gguf":
        options.check_writable(recipe_file(output), overwrite)
    check_source(model := located(model))

    from fewbits.cli.render.runtimes import print_commands
    from fewbits.cli.render.summary import as_document, as_screen
    from fewbits.execution.run_context import journal_of
    from fewbits.workflows.exam import Exam
    from fewbits.workflows.quantize import QuantizeJob
    from fewbits.workflows.source_model import SourceModel
    from fewbits.workflows.targets import target_for

    with working() as run_context:
        source_model = SourceModel(model, samples, method, device, data.stream)
        budget, default_note = budget or options.default_budget(kind, source_model, given), None
        if budget and budget.file_type and kind == "gguf":
            default_note = (
                f"chosen for the size and speed of {budget.file_type}; --size sets another"
            )
        elif budget and budget.is_default:
            default_note = options.MIXED_NOTE
        elif not budget and "weights" not in asked:
            recipe = options.with_default_weights(
                recipe, source_model.skeleton, source_model.is_causal, kind
            )
            default_note = options.default_note(recipe, source_model.is_causal)
        keeps_embeddings = "embeddings" in asked or kind == "compressed-tensors"
        exam = Exam(source_model, wanted) if wanted else None
        target, saves_memory = target_for(kind, like), bool(data.stream)
        job = QuantizeJob(
            source_model, recipe, budget, keeps_embeddings, target, exam, saves_memory
        )
        if run_context.ranks.is_first and journal_of(output).exists():
            complain(f"using what fits of the unfinished work in {journal_of(output)}", "resuming")

        def announce(seconds: float) -> None:
            each = " for each trial of --max-kl" if max_kl else ""
            complain(f"{in_words(seconds)}{each}; --effort trades time for loss", "estimated time")

        outcome = job.run(output, overwrite, run_context, announce)
    if outcome and as_json:
        print_json(as_document(outcome))
    elif outcome:
        console().print(as_screen(outcome, data.name, default_note))
        if outcome.kind == "gguf":
            print_commands(output)
    if outcome and outcome.task_failure:
        raise outcome.task_failure
