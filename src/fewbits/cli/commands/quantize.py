"""`fewbits quantize`: the main job."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from fewbits.cli import options
from fewbits.cli.command_line import public_command
from fewbits.cli.destination import Destination
from fewbits.cli.render.terminal import complain, console, in_words, print_json, printable, working
from fewbits.cli.samples import SampleOptions
from fewbits.cli.tasks import TaskOptions
from fewbits.contents.provenance import Provenance
from fewbits.errors import InputError
from fewbits.numeric.budgets import Budget, as_budgets
from fewbits.numeric.choices import as_effort, as_method

if TYPE_CHECKING:
    from fewbits.workflows.outcome import Outcome


def quantize(
    command: Context,
    model: options.Model,
    out: Annotated[
        str,  # A Path would lose a final slash.
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="The new folder, or GGUF file, to save to. End it in a slash for a folder with "
            "a GGUF file and its model card.",
        ),
    ],
    to: Annotated[
        str | None, Option(metavar="KIND", help=f"{options.KIND_HELP} Default: fewbits.")
    ] = None,
    like: options.Like = None,
    sizes: Annotated[
        list[str] | None,
        Option(
            "--size",
            metavar="SIZE,...",
            help="Choose the formats that lose least within this size, which is bytes such as 90MB "
            "or one of llama.cpp's names. Several sizes share one calibration, and OUT is then "
            f"their folder. Default: {options.DEFAULT_SIZES}.",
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
    base_model: Annotated[
        str | None,
        Option(metavar="ORG/REPO", help="The hub id of a local MODEL, for its model card."),
    ] = None,
    device: options.Device = "cpu",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Make a model smaller and faster, save it, and say what was lost.

    After an interruption, the same command resumes from the last finished block.
    """
    from fewbits.checkpoints.provenance import is_repository
    from fewbits.checkpoints.sources import check_source, located

    budgets, output = as_budgets(sizes or (), bits, max_kl), Path(out)
    kind = options.output_kind(to, like)
    like = options.like_source(like, output)
    if budgets and kind == "float":
        raise InputError("floats have one size, so --to float takes no budget")
    if budgets and given.weights:
        raise InputError("a budget chooses the weights' formats; leave --weights out")
    recipe, asked = given.recipe(kind), given.settings
    if budgets and "weights" in asked:
        complain(f"the budget chooses the weights' formats, not {given.recipe_file}", "warning")
    if kind != "fewbits" and (recipe.accumulate or recipe.kv_cache not in (None, "auto")):
        raise InputError(
            f"a {kind} model leaves sums and the KV cache to its runtime; drop those options"
        )
    if base_model is not None and not is_repository(base_model):
        raise InputError(f"--base-model takes an id on the hub, as in org/repo; not {base_model!r}")
    method = None if method is None else as_method(method)
    chosen_effort = as_effort(effort)
    distill = chosen_effort.distills if distill is None else distill
    if data.calibration and method == "nearest" and not (budgets or distill):
        raise InputError("--method nearest uses no calibration; drop one of the two options")
    samples = replace(data.read(), effort=chosen_effort, distills=distill)
    tasks = task_options.read()
    destination = Destination(command, out, kind, budgets, overwrite, model)
    check_source(model := located(model))

    from fewbits.cli.render.card import write_cards
    from fewbits.execution.run_context import journal_of
    from fewbits.models.card import Card
    from fewbits.models.export.target import Output
    from fewbits.workflows.calibration_plan import usual_method
    from fewbits.workflows.exam import Exam
    from fewbits.workflows.quantize import QuantizeJob, Wanted
    from fewbits.workflows.source_model import SourceModel
    from fewbits.workflows.targets import target_for
    from fewbits.workflows.trials import Trials

    with working() as run_context:
        source_model = SourceModel(model, samples, method, device, data.stream)
        skeleton, is_causal = source_model.skeleton, source_model.is_causal
        card = Card(model, skeleton, kind, public_command(command, model, like), base_model)
        chosen: list[Budget | None] = [*budgets]
        chosen = chosen or [options.default_budget(kind, source_model, given)]
        note = None
        if (budget := chosen[0]) and budget.file_type and kind == "gguf":
            note = f"chosen for the size and speed of {budget.file_type}; --size sets another"
        elif budget and budget.is_default:
            note = options.MIXED_NOTE
        elif not budget and "weights" not in asked:
            recipe = options.with_default_weights(recipe, skeleton, is_causal, kind)
            note = options.default_note(recipe, is_causal)
        if method is None and is_causal:
            usual = usual_method(skeleton, chosen_effort, recipe, kind if budget else None)
            source_model.plan = replace(source_model.plan, method=usual)
        rest = destination.overwrite, source_model.tokenizer, None, card.provenance
        outputs = (Output(path, *rest) for path in destination.paths(card.provenance.name, chosen))
        keeps_embeddings = "embeddings" in asked or kind == "compressed-tensors"
        exam = Exam(source_model, tasks) if tasks else None
        trials = Trials(source_model, exam, bool(data.stream))
        wanted, target = [*map(Wanted, chosen, outputs)], target_for(kind, like)
        job = QuantizeJob(source_model, recipe, wanted, keeps_embeddings, target, trials)
        if run_context.ranks.is_first and journal_of(output).exists():
            complain(f"using what fits of the unfinished work in {journal_of(output)}", "resuming")

        def announce(seconds: float) -> None:
            each = " for each trial of --max-kl" if max_kl else ""
            complain(f"{in_words(seconds)}{each}; --effort trades time for loss", "estimated time")

        if not (outcomes := job.run(output, run_context, announce, destination.note_saving)):
            return
        card_path = write_cards(card, output, outcomes, data.name is not None)
        destination.finish()
    if as_json:
        _print_document(outcomes, card_path, output)
    else:
        _print_screen(outcomes, card_path, card.provenance, data.name, note)
    if failure := outcomes[0].task_failure:
        raise failure


def _print_document(outcomes: list["Outcome"], card: Path | None, output: Path) -> None:
    from fewbits.cli.render.summary import as_document

    document, *others = map(as_document, outcomes)
    if others:
        shared = {key: document[key] for key in ("model", "kind", "method", "original_bytes")}
        document = shared | {"output": str(output), "sizes": [document, *others]}
    print_json(document | {"card": card and str(card)})


def _print_screen(
    outcomes: list["Outcome"],
    card: Path | None,
    provenance: Provenance,
    text_name: str | None,
    default_note: str | None,
) -> None:
    from fewbits.cli.render.card import shown_size
    from fewbits.cli.render.runtimes import print_commands
    from fewbits.cli.render.summary import as_screen, sizes_screen

    shown = shown_size(outcomes)
    if len(outcomes) > 1:
        console().print(sizes_screen(outcomes, text_name))
    else:
        console().print(as_screen(shown, text_name, default_note))
    print_commands(shown.output)
    if card:
        lacks = " It names no original; --base-model gives one." * (not provenance.base_model)
        print(printable(f"The model card is {card}.{lacks}"))
