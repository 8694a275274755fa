"""Saving a model's values in another kind of file."""

from pathlib import Path

from fewbits.checkpoints.embedding import pipeline_of
from fewbits.checkpoints.outputs import set_documents
from fewbits.checkpoints.sources import require_reachable, weight_bytes
from fewbits.checkpoints.tokenizers import find_tokenizer
from fewbits.errors import InputError
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.models import load
from fewbits.models.card import Card
from fewbits.models.export.fitting import Requantized, make_exact
from fewbits.models.export.target import Output, Target


def convert(
    source: str,
    target: Target,
    path: Path,
    may_requantize: bool,
    overwrite: bool,
    command: str | None = None,
) -> list[Requantized]:
    """Writes the model at `source` to `path`, and returns the tensors that were rounded again.

    command: The command line for the model card, with no local path in it.
    """
    config, tokenizer = load.load_config(source), find_tokenizer(source)
    if target.needs_packed_weights and not load.is_quantized(config):
        raise InputError(f"{source} is not quantized; use `fewbits quantize --to {target.name}`")
    skeleton = load.load_skeleton(source, config)
    if tokenizer is None and skeleton.main_input_name == "input_ids":
        require_reachable(source, "tokenizer_config.json")
    pipeline_of(skeleton)  # It raises if an embedder has a module that fewbits cannot apply.
    target.check(skeleton, tokenizer)
    card = Card(source, skeleton, target.name, command)
    # Our own folder is to run as its source does. Another program is not to be asked to round more.
    compute = "auto" if target.name == Target.name else None
    model = load.load_to_convert(source, compute)
    target.check_weights(FloatModel(model), RunContext())
    changes = make_exact(target, model, may_requantize)
    target.write(model, Output(path, overwrite, tokenizer, provenance=card.provenance))
    if path.is_dir():
        errors = {each.name: each.error for each in changes}
        set_documents(path, card.of_conversion(errors, weight_bytes(path)))
    return changes
