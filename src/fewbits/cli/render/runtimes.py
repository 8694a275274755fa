"""The shell commands that run a GGUF file in llama.cpp and in Ollama, or a folder in mlx-lm."""

import re
import shlex
from pathlib import Path

from fewbits.checkpoints.embedding import is_embedder
from fewbits.checkpoints.gguf_names import projector_file
from fewbits.checkpoints.sources import quantization_of
from fewbits.cli.render.terminal import printable
from fewbits.gguf.file.reader import GgufFile

_TEXT = "A tensor is"
_LONGEST_NAME = 80  # of a model in Ollama


def commands(path: Path) -> dict[str, str]:
    """Returns a command for each of those programs that runs this model."""
    file = _as_argument(path)
    if path.is_dir():
        is_mlx = quantization_of(path).get("quant_method") == "mlx"
        line = shlex.join(["mlx_lm.generate", "--model", file, "--prompt", "What is a tensor?"])
        return {"mlx-lm": line} if is_mlx else {}
    values = GgufFile(path).values
    architecture = values["general.architecture"]
    embeds = is_embedder(path) or not values.get(f"{architecture}.attention.causal", True)
    is_chat = "tokenizer.chat_template" in values and not embeds
    program = "llama-cli" if is_chat else "llama-embedding" if embeds else "llama-completion"
    text = [] if is_chat else [_TEXT]
    length = [] if is_chat or embeds else ["-n", "64"]
    projectors = [projector_file(path)] if projector_file(path).is_file() else []
    tower = [word for each in projectors if is_chat for word in ("--mmproj", _as_argument(each))]
    words = program, "-m", file, *tower, *["-p"] * len(text), *text, *length
    found = {"llama.cpp": shlex.join(words)}
    if architecture.startswith("t5"):  # Ollama runs no encoder with a decoder.
        return found
    name = re.sub(r"[^a-z0-9_.]+", "-", path.stem.lower()).strip("-.")[:_LONGEST_NAME] or "model"
    modelfile = f"{file}.Modelfile"
    lines = (shlex.quote(f'FROM "./{each.name}"') for each in (path, *projectors))
    steps = (
        *(f"echo {x} {'>>' if i else '>'} {shlex.quote(modelfile)}" for i, x in enumerate(lines)),
        shlex.join(["ollama", "create", name, "-f", modelfile]),
        shlex.join(["ollama", "run", name, *text * embeds]),
    )
    return found | {"Ollama": " && ".join(steps)}


def _as_argument(path: Path) -> str:
    """Keeps a name that starts with a hyphen from being taken for an option."""
    return str(path) if path.is_absolute() else f"./{path}"


def print_commands(path: Path) -> None:
    # rich would break a long line, which could then not be pasted.
    for program, command in commands(path).items():
        print(printable(f"In {program}: {command}"))
