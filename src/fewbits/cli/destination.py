"""Where `fewbits quantize` saves: a model's folder, a GGUF file, or a folder of several."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from typer import Context

from fewbits.checkpoints.gguf_names import projector_file
from fewbits.checkpoints.outputs import recipe_file, set_documents
from fewbits.cli import options
from fewbits.cli.command_line import given_options
from fewbits.errors import InputError
from fewbits.numeric.budgets import Budget
from fewbits.utils.digests import digest_of
from fewbits.utils.files import beside


class Destination:
    """The constructor and `paths` raise if saving would fail, or would destroy something."""

    def __init__(
        self,
        context: Context,
        output: str,
        kind: str,
        budgets: Sequence[Budget],
        overwrite: bool,
        source: str,
    ) -> None:
        self.path = path = Path(output)
        self._kind, self._source = kind, source
        # A command that was interrupted after it saved a model may replace that, and no other may.
        self._mark = beside(path, "unfinished")
        given = [(parameter.name, value) for parameter, value in given_options(context)]
        self._command = digest_of(ascii(given).encode()).encode()
        is_resumed = self._mark.is_file() and self._mark.read_bytes() == self._command
        self.overwrite = overwrite or is_resumed
        is_folder = path.is_dir() or output.endswith(("/", os.sep))
        # Whether the models lie within the folder, each under a name of its own.
        self.is_collection = len(budgets) > 1 or (kind == "gguf" and is_folder)
        if not self.is_collection:
            self._check(path, bool(budgets))
        elif path.suffix.lower() == ".gguf" or path.is_file():
            raise InputError(f"{path} would be a folder, with a model for each size; name a folder")
        elif (path / "config.json").exists():
            raise FileExistsError(f"{path} holds a model, and so no others; choose another name")
        else:
            options.check_writable(path, self.overwrite)

    def _check(self, path: Path, has_recipe: bool) -> None:
        options.check_output(path, self._kind, self.overwrite, self._source)
        if self._kind == "gguf":
            for other in [projector_file(path), *[recipe_file(path)] * has_recipe]:
                options.check_writable(other, self.overwrite)

    def paths(self, model_name: str, budgets: Sequence[Budget | None]) -> list[Path]:
        """Returns where each model goes. llama.cpp and Ollama find a type in a file's name."""
        if not self.is_collection:
            return [self.path]
        names = [(budget.name or budget.file_type or "") if budget else "" for budget in budgets]
        if self._kind == "gguf":
            stem = re.sub(r"[^\w.]+", "-", model_name, flags=re.ASCII).strip("-.")[:100] or "model"
            names = [f"{stem}-{name}".rstrip("-") + ".gguf" for name in names]
        for name in names:
            self._check(self.path / name, True)
        return [self.path / name for name in names]

    def note_saving(self) -> None:
        self._mark.write_bytes(self._command)
        if self.is_collection:  # The earlier card tells of a model that is gone.
            set_documents(self.path, {})

    def finish(self) -> None:
        self._mark.unlink(missing_ok=True)
