"""The model card: the README.md from which the hub, and a reader, learn what a model is."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from huggingface_hub import ModelCardData

from fewbits.checkpoints.documents import CARD, LOSS_HEADING, REPORT
from fewbits.checkpoints.embedding import cross_encoder_of, gives_embeddings
from fewbits.checkpoints.provenance import read_provenance
from fewbits.contents.provenance import HUB
from fewbits.evaluation.throughput import QUESTION
from fewbits.execution.batches import is_causal
from fewbits.numeric.budgets import format_size
from fewbits.utils.versions import RELEASE

# The hub's name for the library that loads each kind of file, and what the card says of the kind.
_KINDS = {
    "fewbits": ("fewbits", "in fewbits' own format, which no other program loads"),
    "gguf": ("gguf", "as GGUF, for llama.cpp and Ollama"),
    "compressed-tensors": ("transformers", "as compressed-tensors, for vLLM and transformers"),
    "mlx": ("mlx", "for mlx-lm"),
    "float": ("transformers", "as plain floats, for transformers"),
}
UNMEASURED = "Its loss was not measured; `fewbits compare ORIGINAL .` does that."
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])")


def as_text(text: object) -> str:
    """Escapes what Markdown would take for markup, and leaves one line."""
    line = "".join(each if each.isprintable() else " " for each in str(text))
    return _MARKUP.sub(r"\\\g<0>", " ".join(line.split()))


def code_block(language: str, *lines: str) -> str:
    code = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


class Card:
    """Makes a model's documents. The constructor reads, or downloads, all that they need.

    model: The model of `source`, or its skeleton.
    command: The command line, with no local path in it.
    base_model: The original's id on the hub, in place of the one that the source shows.
    """

    def __init__(
        self,
        source: str,
        model: Any,
        kind: str,
        command: str | None = None,
        base_model: str | None = None,
    ) -> None:
        found, self._licences = read_provenance(source)
        if base_model and base_model != found.base_model:
            name = base_model.rpartition("/")[2]
            found = replace(found, name=name, base_model=base_model, revision=None)
        name = found.name or f"{model.config.model_type}-{_count(model.num_parameters())}"
        self.provenance, self._kind = replace(found, name=name, command=command), kind
        self._class = type(model).__name__
        self._writes = is_causal(model) and not (cross_encoder_of(model) or gives_embeddings(model))

    def usage(self, folder: str = ".") -> str:
        """Shows how the kind's runtime loads a folder, whose path is relative to the card."""
        here, question = shlex.quote(folder), shlex.quote(QUESTION)
        commands = {
            "fewbits": f"fewbits generate {here} {question}",
            "mlx": f"mlx_lm.generate --model {here} --prompt {question}",
            "compressed-tensors": f"vllm serve {here}",
        }
        load = f"transformers.{self._class}.from_pretrained"
        load = "fewbits.load_model" if self._kind == "fewbits" else load
        lines = f"import {load.partition('.')[0]}", "", f"model = {load}({json.dumps(folder)})"
        blocks = [code_block("python", *lines)] * (self._kind != "mlx")
        if self._kind in commands and (self._writes or not blocks):
            blocks.insert(0, code_block("sh", commands[self._kind]))
        return "\n\n".join(blocks)

    def documents(
        self,
        loss: Sequence[str],
        method: Sequence[str],
        report: Mapping[str, object] | None = None,
        usage: str | None = None,
    ) -> dict[str, bytes]:
        """Returns the card, the report and the licences by name.

        loss, method: The paragraphs of those sections, in Markdown.
        """
        given = self.provenance
        original = "a local model"
        if given.base_model:
            original = f"[{as_text(given.base_model)}]({HUB}{given.base_model})"
            original += f" at commit `{given.revision[:7]}`" if given.revision else ""
        command = [code_block("sh", given.command)] if given.command else []
        paragraphs = (
            f"---\n{self._front_matter()}\n---",
            f"# {as_text(given.name)}, quantized",
            f"fewbits {RELEASE} made this from {original}, and saved it {_KINDS[self._kind][1]}.",
            "## How to use it",
            "Download the files, and run this in their folder:",
            usage or self.usage(),
            *(LOSS_HEADING, *loss),
            *("## How it was made", *command, *method),
            *("## Licence", self._terms()),
        )
        texts = {CARD: "\n\n".join(paragraphs)}
        if report is not None:
            known = {"fewbits": RELEASE, "kind": self._kind, **vars(given), **report}
            texts[REPORT] = json.dumps(known, indent=2, allow_nan=False)
        return {name: f"{text}\n".encode() for name, text in texts.items()} | self._licences

    def of_conversion(self, errors: Mapping[str, float], size: int) -> dict[str, bytes]:
        """Returns the documents of a converted model. The source's report is not true of it.

        errors: The relative change of each tensor that was rounded again.
        """
        change = "Converting changed no value."
        if errors:
            worst = max(errors.values())
            change = f"Converting rounded {len(errors)} tensors again, by at most {worst:.1%}."
        report = {"bytes": size, "requantized": dict(errors)}
        method = f"It was converted from another kind of file, and takes {format_size(size)}."
        earlier = "It has whatever its source lost in being quantized."
        return self.documents([f"{earlier} {change} {UNMEASURED}"], [method], report)

    def _front_matter(self) -> str:
        given = self.provenance
        licences = given.license.split(",") if given.license else [None]
        data: dict[str, Any] = {
            "base_model": given.base_model,
            "base_model_relation": "quantized",
            "license": licences[0] if len(licences) == 1 else licences,
            "license_name": given.license_name,
            "license_link": given.license_link,
            "language": [*given.language] or None,
            "pipeline_tag": given.pipeline_tag,
            "library_name": _KINDS[self._kind][0],
            "tags": ["fewbits", *{self._kind} - {"fewbits", "float"}],
        }
        return ModelCardData(**data).to_yaml()

    def _terms(self) -> str:
        given = self.provenance
        name, files = given.license_name or given.license, ", ".join(map(as_text, self._licences))
        if not (name or files):
            return "No licence was found with the original. Its terms apply to this model too."
        named = f", {as_text(name)}," if name else ""
        copies = f" These files come from the original: {files}." if files else ""
        return f"The original's licence{named} applies to this model too.{copies}"


def _count(parameters: int) -> str:
    units = (10**9, "B"), (10**6, "M")
    unit, letter = next((each for each in units if parameters >= each[0]), (1000, "K"))
    return f"{float(f'{parameters / unit:.3g}'):g}{letter}"
