"""Measures a prediction head's cost on a real shape, and how often a trained one is right."""

from functools import partial
from pathlib import Path
from unittest import mock

import texts
import torch
import transformers
from shapes import QWEN, random_model
from small_hybrids import trained
from tables import print_header, print_row
from timing import time_interleaved

import fewbits as fb
from fewbits.inference.runners import graph_runner
from fewbits.runtime.drafts import Drafter, Guesses, likeliest
from fewbits.runtime.pages import CachedSequence
from fewbits.runtime.runner import Chunk
from fewbits.runtime.store import Store

_PROMPT, _STEPS, _SECONDS = 256, 4, 25


class _Steps:
    """Decodes one sequence, and takes every guess for right, since those cost a replay too."""

    def __init__(self, model: object, guesses: int) -> None:
        self._runner, self._guesses = graph_runner(model, "mtp" if guesses else None), guesses
        self._store, self._sequence = (
            Store(self._runner),
            CachedSequence([*range(_PROMPT)], _PROMPT),
        )
        self._store.open(self._sequence, 0)
        self._run(self._sequence.tokens[:-1], False)

    def _run(self, tokens: list[int], is_decode: bool) -> None:
        store, sequence, count = self._store, self._sequence, len(tokens) * is_decode
        store.reserve(sequence, len(tokens))
        chunk = Chunk(sequence, tokens, count, is_decode, max(0, count - 1))
        self._runner.run([chunk], store.places).argmax(-1)
        store.commit(sequence, sequence.computed + len(tokens))

    def __call__(self) -> None:
        runner, store, sequence = self._runner, self._store, self._sequence
        for _ in range(_STEPS):
            guesses, hidden = [], self._guesses and runner.hidden_before(sequence)
            for _ in range(self._guesses):
                store.reserve(sequence, len(guesses) + 1)
                (logits,), tokens, (hidden,) = runner.guess(
                    [(sequence, guesses, hidden)], store.places
                )
                guesses.append(likeliest(logits, tokens).token)
            self._run([sequence.tokens[-1], *guesses], True)


def _cost() -> None:
    model = random_model(QWEN, has_head=True)
    times = time_interleaved({count: _Steps(model, count) for count in range(4)}, _SECONDS)
    print_header("Guesses", "Tokens checked", "Milliseconds", "Plain steps")
    for count, seconds in times.items():
        print_row(count, count + 1, f"{1000 * seconds / _STEPS:.1f}", f"{seconds / times[0]:.2f}")


def _acceptance(keep: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := trained(keep, "qwen3.5"))
    windows = partial(texts.prose, tokenizer)
    model = fb.quantize_model(fb.load_model(folder), "int4:g32", "gptq", windows("valid", 8))
    outcomes, learn = [], Drafter.learn

    def counted(drafter: Drafter, text: Guesses, tokens: list[int]) -> None:
        outcomes.extend(x.token == token for x, token in zip(text.ahead, tokens, strict=False))
        learn(drafter, text, tokens)

    prompts = windows(windows=16)[:, :64]
    with (
        mock.patch.object(Drafter, "learn", counted),
        mock.patch.object(Guesses, "look_up", return_value=[]),
    ):
        drafted = [fb.generate(model, prompt, 64, draft="mtp") for prompt in prompts]
    assert all(map(torch.equal, drafted, (fb.generate(model, x, 64, draft=None) for x in prompts)))
    print(f"\nThe small trained head was right in {sum(outcomes)} of its {len(outcomes)} guesses.")


def main(keep: Path) -> None:
    _cost()
    _acceptance(keep)
