"""Makes each slow thing that the benchmarks need of a model once, and keeps it in a file."""

import json
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import texts
import torch
import transformers
from llama_peer import Peer, write_gguf
from models import GRANITE, HUB_IDS, LARGE, SMOLLM3
from peer_files import importance_matrix, quantize_file, tensor_bytes
from processes import timed_command
from speeds import after_first, divergence

import fewbits as fb
from fewbits.checkpoints.sources import weight_bytes
from fewbits.models.export.fitting import fit_recipe
from fewbits.modules.parameters import parameter_refs
from fewbits.utils.files import staged
from fewbits.workflows.targets import TARGETS

TEXTS = {"prose": 4, "code": 2, "chat": 2}  # The small models get twice these numbers of windows.
CALIBRATION_WINDOWS = 16


class Score(NamedTuple):
    bytes: int
    losses: list[float]  # the KL from the original, on each of TEXTS


class ModelFiles:
    """The references, quantized files and scores of one model, in a folder under `keep`."""

    def __init__(self, keep: Path, name: str) -> None:
        self.name, self.hub_id, self._keep = name, HUB_IDS[name], keep
        factor = 1 if name in (LARGE, GRANITE, SMOLLM3) else 2
        self.windows = {text: factor * count for text, count in TEXTS.items()}

    def _file(self, name: str, write: Callable[[Path], object]) -> Path:
        if not (path := self._keep / self.name / name).exists():
            print(f"Making {path}", file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged(path, overwrite=True) as temporary:
                write(temporary)
        return path

    def _json(self, name: str, make: Callable[[], object]) -> Any:
        path = self._file(f"{name}.json", lambda path: path.write_text(json.dumps(make())))
        return json.loads(path.read_text())

    def _torch(self, name: str, make: Callable[[], object]) -> Any:
        return torch.load(self._file(f"{name}.pt", lambda path: torch.save(make(), path)))

    @cached_property
    def original(self) -> Any:
        return fb.load_model(self.hub_id)

    def free_original(self) -> None:
        vars(self).pop("original", None)

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.hub_id)

    @cached_property
    def weights(self) -> int:
        config = transformers.AutoConfig.from_pretrained(self.hub_id)
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config).num_parameters()

    def ids(self, text: str, window: int) -> torch.Tensor:
        replies = partial(self._json, "../replies", texts.write_replies)  # All models share them.
        makers = {
            "prose": lambda: texts.prose(self.tokenizer),
            "code": lambda: texts.code(self.tokenizer),
            "chat": lambda: texts.chat(self.tokenizer, replies()),
        }
        return self._torch(f"references/{text}", makers[text])[window][None]

    def reference(self, text: str, window: int) -> torch.Tensor:
        """Returns the original's logits. Less their largest, they lose little in float16."""

        def make() -> torch.Tensor:
            logits = self.original(self.ids(text, window), use_cache=False).logits[0]
            return (logits - logits.amax(-1, keepdim=True)).clamp(min=-1e4).half()

        return self._torch(f"references/{text}-{window}", make).float()

    def wide(self) -> Path:
        """Returns the original as a GGUF file, after checking that it is the same model."""

        def write(path: Path) -> None:
            write_gguf(self.original, path)
            with Peer(path, texts.WINDOW) as peer:
                logits = peer.forward(self.ids("prose", 0)[0, :64].tolist(), all_logits=True)
                if not (kl := divergence(self.reference("prose", 0)[:64], logits)) < 0.05:
                    raise AssertionError(f"the float file is not the same model: KL {kl:.3f}")

        return self._file("wide.gguf", write)

    def theirs(self, file_type: str) -> Path:
        """Returns the file that llama.cpp's quantizer makes, with an importance matrix."""

        def importance() -> dict[str, torch.Tensor]:
            windows = texts.prose(self.tokenizer, "valid", CALIBRATION_WINDOWS)
            return importance_matrix(self.original, windows)

        def write(path: Path) -> None:
            quantize_file(self.wide(), path, file_type, self._torch("importance", importance))

        return self._file(f"theirs/{file_type}.gguf", write)

    def rounded(self, format: str) -> tuple[Path, Path]:
        """Returns a folder and a GGUF file with the same codes and scales, found by `search`."""

        def save(path: Path) -> None:
            model = fb.load_model(self.hub_id)
            recipe = fit_recipe(TARGETS["gguf"], model, fb.Recipe(format), set()).recipe
            TARGETS["gguf"].settle(parameter_refs(fb.quantize_model(model, recipe, "search")))
            fb.save_model(model, path, tokenizer=self.tokenizer, overwrite=True)

        folder = self._file(f"rounded/{format}", save)
        gguf = self._file(f"rounded/{format}.gguf", lambda p: write_gguf(fb.load_model(folder), p))
        return folder, gguf

    def _output(self, options: str, calibrated: bool) -> Path:
        words = [word.removeprefix("--") for word in options.split()]
        name = "-".join(["text" if calibrated else "self", *words])
        return self._keep / self.name / "ours" / (f"{name}.gguf" if "gguf" in words else name)

    def command(self, options: str, calibrated: bool = True) -> dict[str, Any]:
        """Runs `fewbits quantize`, and returns its JSON report with `seconds` and `peak`.

        If `calibrated`, it gets the text of llama.cpp's importance matrix. A GGUF file is measured
        on our prose, so that the report can be compared with what llama.cpp gives.
        """
        output, words = self._output(options, calibrated), options.split()
        if calibrated:
            words += "--calibration", texts.wikitext_file("valid")
            words += "--calibration-tokens", CALIBRATION_WINDOWS * texts.WINDOW
        if "gguf" in words:
            words += "--text", texts.wikitext_file("test")
            words += "--max-tokens", self.windows["prose"] * texts.WINDOW
        self.free_original()
        run = partial(timed_command, "quantize", self.hub_id, "-o", output, "--overwrite", *words)
        return self._json(f"reports/{output.name}", run)

    def ours(self, options: str, calibrated: bool = True) -> Path:
        """Returns the folder or file that `fewbits quantize` makes with these options."""
        if not (output := self._output(options, calibrated)).exists():
            self.command(options, calibrated)
        return output

    def _losses(self, logits_of: Callable[[torch.Tensor], object]) -> list[float]:
        def loss(text: str, window: int) -> float:
            pair = self.reference(text, window), logits_of(self.ids(text, window))
            return divergence(*map(after_first, pair))

        return [sum(loss(text, i) for i in range(n)) / n for text, n in self.windows.items()]

    def _score_folder(self, path: Path) -> Score:
        model = fb.load_model(path)
        losses = self._losses(lambda ids: model(ids, use_cache=False).logits[0])
        return Score(weight_bytes(path), losses)

    def _score_gguf(self, path: Path) -> Score:
        with Peer(path, texts.WINDOW) as peer:

            def logits_of(ids: torch.Tensor) -> object:
                peer.truncate_cache(0)
                return peer.forward(ids[0].tolist(), all_logits=True)

            return Score(tensor_bytes(path), self._losses(logits_of))

    def score(self, path: Path) -> Score:
        """Runs a folder in fewbits, or a GGUF file in llama.cpp, on the windows of each text."""
        measure = self._score_folder if path.is_dir() else self._score_gguf
        name = f"scores/{path.parent.name}-{path.name}-{path.stat().st_mtime_ns}"
        return Score(*self._json(name, partial(measure, path)))
