"""Drives the engine's runners and its loop by hand."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from tiny import byte_tokenizer

from fewbits.inference.engine import Limits, engine_for
from fewbits.runtime.pages import CachedSequence
from fewbits.runtime.requests import Settings
from fewbits.runtime.runner import Chunk, GraphRunner
from fewbits.runtime.store import Store


def logits_in_passes(runner, texts, prompt_lengths, passes):
    """Returns the logits of each text. Each pass gives the number of tokens that each takes."""
    store, found = Store(runner), [[] for _ in texts]
    sequences = [*map(CachedSequence, texts, prompt_lengths)]
    for sequence in sequences:
        store.open(sequence, 0)
    for counts in passes:
        chunks = {
            index: Chunk(x, x.tokens[x.computed : x.computed + n], n, x.computed >= x.prompt_length)
            for index, (x, n) in enumerate(zip(sequences, counts, strict=True))
            if n and store.reserve(x, n)
        }
        chunks = dict(sorted(chunks.items(), key=lambda item: not item[1].is_decode))
        rows = [*runner.run([*chunks.values()], store.places)]
        for index, chunk in chunks.items():
            found[index] += [rows.pop(0) for _ in chunk.tokens]
            store.commit(chunk.sequence, chunk.sequence.computed + len(chunk.tokens))
    return [torch.from_numpy(np.stack(each)) for each in found]


@contextmanager
def recorded_passes():
    """Lists the chunks of each pass, as their sizes. Those of prompts are negative."""
    passes, run = [], GraphRunner.run

    def recorded(self, chunks, places, *position):
        if not position:  # The check against transformers gives one.
            passes.append([len(x.tokens) * (1 if x.is_decode else -1) for x in chunks])
        return run(self, chunks, places, *position)

    with mock.patch.object(GraphRunner, "run", recorded):
        yield passes


def prefilled(passes):
    return -sum(size for sizes in passes for size in sizes if size < 0)


class Loop:
    """An engine without a thread, whose replies never end early."""

    def __init__(self, model, draft=None, max_batch=8, max_queue=64, cache_memory=None):
        self.engine = engine_for(
            model, byte_tokenizer(), draft, Limits(None, max_batch, max_queue, cache_memory)
        )
        self.step, self.store, self._jobs = self.engine.step, self.engine.scheduler.store, []

    def submit(self, prompt, count, n=1, **settings):
        own = Settings(count, min_new_tokens=count, **settings)
        self._jobs += (jobs := self.engine.submit([(prompt, own)] * n))
        return jobs[0] if n == 1 else jobs

    def finish(self, after_step=lambda: None):
        while not all(job.has_ended for job in self._jobs):
            self.step()
            after_step()

    def reply(self, prompt, count, **settings):
        job = self.submit(prompt, count, **settings)
        self.finish()
        return job.result()
