"""Exporting to GGUF, which llama.cpp and Ollama load."""

import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf as library

from fewbits.checkpoints.assembly import take_apart
from fewbits.checkpoints.companions import PROCESSOR, companion_files, is_among
from fewbits.checkpoints.gguf import blocks
from fewbits.checkpoints.gguf.tokenizer import write as write_tokenizer
from fewbits.checkpoints.outputs import recipe_file, require_replaceable
from fewbits.checkpoints.sources import located
from fewbits.errors import InputError
from fewbits.io.export.gguf_formats import GgufFormats
from fewbits.io.export.target import (
    Output,
    exact_values,
    scaled_weight,
)
from fewbits.io.gguf import architecture, generation_config
from fewbits.modules.parameters import parameter_refs
from fewbits.utils.files import staged


class Gguf(GgufFormats):
    def _writer(self, model: Any, tokenizer: Any) -> library.GGUFWriter:
        writer = architecture.new_writer(model)
        if tokenizer is None:
            raise InputError("a GGUF file needs the model's tokenizer, and this model has none")
        write_tokenizer(writer, tokenizer, model.config.vocab_size)
        generation_config.write(writer, model.generation_config, tokenizer)
        return writer

    def check(self, skeleton: Any, tokenizer: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # `write` gives these warnings.
            self._writer(skeleton, tokenizer)
        files = companion_files(located(skeleton.name_or_path))
        lost = [name for name in files if is_among(name, PROCESSOR)]
        lost += generation_config.left_out(skeleton.generation_config, tokenizer)
        if lost:
            warnings.warn(f"GGUF has no place for {', '.join(lost)}", stacklevel=1)

    def extra_bytes(self, skeleton: Any, tokenizer: Any) -> int:
        with (
            TemporaryDirectory(prefix="fewbits-") as scratch,
            warnings.catch_warnings(action="ignore"),
        ):
            _finish(self._writer(skeleton, tokenizer), Path(scratch, "header"))
            header = Path(scratch, "header").stat().st_size
        return header + sum(2 * p.numel() for p in skeleton.parameters() if p.ndim == 1)

    def write(self, model: Any, output: Output) -> None:
        require_replaceable(output.path, self.name)
        writer, sizes = self._writer(model, output.tokenizer), Counter[str]()
        names = {ours: theirs for theirs, ours in architecture.names(model.config).items()}
        for ref in parameter_refs(model):
            if (weight := scaled_weight(ref)) is None:
                kind, rows = blocks.write_floats(exact_values(ref.parameter).float().numpy())
            else:
                written = blocks.write(take_apart(weight))
                assert written is not None
                kind, rows = written
            order = architecture.row_order(model.config, ref.name, len(rows))
            writer.add_tensor(
                names[ref.name], rows if order is None else rows[order], raw_dtype=kind
            )
            sizes[kind.name] += ref.parameter.numel()
        commonest = sizes.most_common(1)[0][0]
        kinds = library.LlamaFileType
        writer.add_file_type(
            getattr(
                kinds, f"MOSTLY_{commonest}", kinds.ALL_F32 if commonest == "F32" else kinds.GUESSED
            )
        )
        with staged(output.path, output.overwrite) as temporary:
            _finish(writer, temporary)
        if output.recipe is not None:
            output.recipe.save(recipe_file(output.path), overwrite=output.overwrite)


def _finish(writer: library.GGUFWriter, path: Path) -> None:
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
