"""Times MiniLM and Whisper against the int8 models of onnxruntime and CTranslate2."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import encoder_peers as peers
import numpy as np
import torch
import transformers
from encoder_peers import END, MINILM, PROMPT, WHISPER
from tables import print_header, print_row, ratio
from texts import wikitext
from timing import in_sequence, time_interleaved
from torch import Tensor

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.inference.kv_cache import CACHE

RECIPES = "int8:g128/int8:g32", "int6:g128/int8:g128"  # the command's default, and a fast one
PASSAGES, STEPS, SAMPLE_RATE = 32, 32, 16_000
WHISPER_LIMIT = 0.75  # onnxruntime's int8 encoder is off by over 0.5, and zeros would be by 1.
LOGIT_GAP = 4  # On average, a side's tokens score less than this below float32's best.


@dataclass
class Case:
    """A job that every side can do. A side whose error exceeds `limit` is plainly wrong."""

    label: str
    run: Callable[[Any], object]
    error: Callable[[Any], float]
    limit: float
    repeats: int = 1  # A short job is repeated in each turn, so that waking threads counts little.


class TorchMiniLM:
    def __init__(self, model: Any) -> None:
        self._model = model

    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self._model(**inputs).last_hidden_state


class TorchWhisper:
    def __init__(self, model: Any) -> None:
        self._model = model
        model.generation_config.update(suppress_tokens=[END], begin_suppress_tokens=None)

    def encode(self, features: Tensor) -> Tensor:
        return self._model.model.encoder(features).last_hidden_state

    def transcribe(self, features: Tensor, steps: int) -> list[int]:
        """Decodes greedily in a plain loop, as onnxruntime's side does."""
        inputs, new, tokens = {"encoder_outputs": self._model.model.encoder(features)}, PROMPT, []
        for _ in range(steps):
            output = self._model(decoder_input_ids=torch.tensor([new]), **inputs)
            inputs[CACHE], logits = output[CACHE], output.logits[0, -1].numpy()
            logits[END] = -np.inf
            tokens += (new := [int(logits.argmax())])
        return tokens

    def generate(self, features: Tensor, steps: int) -> list[int]:
        ids = self._model.generate(features, language="en", task="transcribe", max_new_tokens=steps)
        return ids[0].tolist()

    def logits(self, features: Tensor, forced: list[int]) -> Tensor:
        """Returns the logits that predict each of the forced tokens."""
        ids = torch.tensor([PROMPT + forced[:-1]])
        return self._model(features, decoder_input_ids=ids).logits[0, -len(forced) :]


def passages() -> list[str]:
    """Returns paragraphs of WikiText that are long enough to need no padding."""
    return [line for line in wikitext().splitlines() if len(line.split()) >= 128][:PASSAGES]


def speech_like_signal() -> np.ndarray:
    """Returns 30 seconds of syllables, each of them harmonics of a pitch under three formants."""
    random, time = np.random.default_rng(0), np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    harmonics, syllables = np.arange(1, 31)[:, None], []
    for _ in range(120):
        pitch = random.uniform(100, 180) * (1 + random.uniform(-0.6, 0.6) * time)
        formants = random.uniform([300, 900, 2300], [800, 2200, 3200])
        gains = sum(1 / (1 + ((harmonics * pitch - f) / 90) ** 2) for f in formants) / harmonics
        voice = (gains * np.sin(2 * np.pi * harmonics * pitch.cumsum() / SAMPLE_RATE)).sum(0)
        syllables.append(voice * np.hanning(len(time)) * (random.random() > 0.15))
    signal = np.concatenate(syllables)
    return 0.5 * signal / abs(signal).max() + random.normal(0, 0.002, len(signal))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    return float((actual - expected).norm() / expected.norm())


def minilm_case(exact: TorchMiniLM, batch: int, tokens: int, repeats: int) -> Case:
    """Returns a case that times one batch, and measures the error over all the passages."""
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(MINILM), passages()
    batches = [
        tokenizer(texts[i : i + batch], truncation=True, max_length=tokens, return_tensors="pt")
        for i in range(0, len(texts), batch)
    ]

    def embed(side: Any) -> Tensor:
        return torch.cat([side.encode(inputs).mean(1) for inputs in batches]).double()

    expected = embed(exact)
    return Case(
        f"MiniLM, {batch} x {tokens} tokens",
        lambda side: side.encode(batches[0]),
        lambda side: 1 - float(torch.cosine_similarity(embed(side), expected).mean()),
        limit=0.1,
        repeats=repeats,
    )


def minilm_cases(exact: TorchMiniLM) -> Iterator[Case]:
    for batch, tokens, repeats in (1, 16, 20), (1, 128, 8), (32, 128, 1):
        yield minilm_case(exact, batch, tokens, repeats)


def whisper_cases(exact: TorchWhisper) -> Iterator[Case]:
    extract = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    audio = extract(speech_like_signal(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    features = audio.input_features.contiguous()
    states = exact.encode(features)
    yield Case(
        "Whisper, encoder",
        lambda side: side.encode(features),
        lambda side: relative_error(side.encode(features), states),
        limit=WHISPER_LIMIT,
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)
    forced = tokenizer(passages()[0], add_special_tokens=False).input_ids[:STEPS]
    logits = exact.logits(features, forced)

    @cache
    def decoding_error(side: Any) -> float:
        """Returns the error of forced logits, or infinity if float32 rejects the transcript."""
        if len(tokens := side.transcribe(features, STEPS)) != STEPS:
            raise AssertionError(f"{type(side).__name__} took {len(tokens)} steps, not {STEPS}")
        scores = exact.logits(features, tokens).index_fill(1, torch.tensor(END), -torch.inf)
        if not (scores.amax(1) - scores[range(STEPS), tokens]).mean() < LOGIT_GAP:
            return torch.inf
        return relative_error(side.logits(features, forced), logits)

    label = f"Whisper, encoder and {STEPS} steps"
    yield Case(label, lambda side: side.transcribe(features, STEPS), decoding_error, WHISPER_LIMIT)
    yield Case(
        "The same by `model.generate`",
        lambda side: getattr(side, "generate", side.transcribe)(features, STEPS),
        decoding_error,
        WHISPER_LIMIT,
    )


MODELS = {
    "minilm": (MINILM, minilm_cases, TorchMiniLM, peers.OnnxMiniLM, peers.CTranslate2MiniLM),
    "whisper": (WHISPER, whisper_cases, TorchWhisper, peers.OnnxWhisper, peers.CTranslate2Whisper),
}


def quantized(name: str, recipe: str) -> Any:
    weights, compute = recipe.split("/")
    model = fb.load_model(name)
    fb.quantize_model(model, fb.Recipe(weights, "int8:g32", compute=compute), "search")
    assert describe_path(model) == "fused blocks", describe_path(model)
    return model


def compare(
    case: Case, ours: dict[str, Any], onnx: dict[str, dict[str, Any]], ct2: Any, seconds: float
) -> None:
    """Prints the case's row. `onnx` has each graph's variants by their names."""
    sides = ours | {"CTranslate2": ct2}
    errors = {name: case.error(side) for name, side in sides.items()}
    variants = []
    for graph in onnx.values():  # A graph's variants run the same kernels, so the error decides.
        errors |= {name: case.error(side) for name, side in graph.items()}
        if sane := [name for name in graph if errors[name] <= case.limit]:
            variants.append(best := min(sane, key=errors.__getitem__))
            sides[best] = graph[best]
    if not variants or not all(errors[name] <= case.limit for name in sides):
        raise AssertionError(f"a side is wrong in {case.label}: the errors are {errors}")

    rivals = {n: in_sequence([partial(case.run, s)] * case.repeats) for n, s in sides.items()}
    times = time_interleaved(rivals, seconds)
    variant = min(variants, key=times.__getitem__)
    peer = min(variant, "CTranslate2", key=times.__getitem__)

    def figures(name: str) -> str:
        return f"{times[name] / case.repeats * 1e3:.1f}, {errors[name]:.2g}"

    print_row(
        case.label,
        *map(figures, ours),
        f"{figures(variant)} ({variant})",
        figures("CTranslate2"),
        ", ".join(ratio(times[peer], times[recipe]) for recipe in ours),
    )


def benchmark(label: str, folder: Path) -> None:
    name, cases, torch_side, onnx_side, ct2_side = MODELS[label]
    onnx = {
        graph: {f"{graph}, {bits} bits": onnx_side(folder, graph, bits) for bits in peers.BITS}
        for graph in peers.GRAPHS
    }
    ct2, exact = ct2_side(folder), torch_side(fb.load_model(name))
    ours = {recipe: torch_side(quantized(name, recipe)) for recipe in RECIPES}
    with torch.inference_mode():
        for case in cases(exact):
            compare(case, ours, onnx, ct2, seconds=4)


def main(keep: Path) -> None:
    transformers.logging.set_verbosity_error()
    peers.configure()
    ours = (f"`{recipe.partition('/')[0]}`" for recipe in RECIPES)
    print_header("Case", *ours, "onnxruntime", "CTranslate2", "Speed of our two")
    for label in MODELS:
        benchmark(label, keep / label)
