"""What holding a reply to a grammar costs in decode, on the smallest model, where it shows most."""

import json
import time
from pathlib import Path

import jsonschema
from model_files import ModelFiles
from models import SMALL
from serving import ALL, SCHEMA
from tables import print_header, print_row, rate

import fewbits as fb
from fewbits.inference.engine import Limits, engine_for
from fewbits.runtime.chat import prompt_ids
from fewbits.runtime.requests import Settings

TOKENS = 96
# The first rules nothing out, so that its reply is the free one. Under the others the model, which
# is not told of the schema, often wants a token that it may not have, and a mask must be made.
CASES = {
    "Any text, by a regular expression": {"regex": "(?s:.*)"},
    "Lower-case words, by a regular expression": {"regex": "[a-z]{1,9}( [a-z]{1,9}){200}"},
    "The schema above": {"json_schema": SCHEMA},
}


def main(keep: Path) -> None:
    model = fb.load_model((files := ModelFiles(keep, SMALL)).rounded("int4:g32")[0])
    engines = [engine_for(model, files.tokenizer, None, Limits()) for _ in range(2)]
    print_header("Held to", "Free, tokens/s", "Held, tokens/s", "Change")
    for name, held in CASES.items():
        seconds, tokens = [0.0, 0.0], [0, 0]
        for prompt in ALL:
            ids = prompt_ids(files.tokenizer, prompt, None)
            settings = Settings(TOKENS, min_new_tokens=TOKENS, **held)
            requests = Settings(TOKENS, min_new_tokens=TOKENS), settings
            jobs = [x.submit([(ids, each)])[0] for x, each in zip(engines, requests, strict=True)]
            for engine, job in zip(engines, jobs, strict=True):
                while not job.prefilled:
                    engine.step()
            # The two take turns at each pass, so that the machine's noise falls on both alike.
            while not any(job.has_ended for job in jobs):
                for index, (engine, job) in enumerate(zip(engines, jobs, strict=True)):
                    start, before = time.perf_counter(), len(job.ids)
                    engine.step()
                    if not job.has_ended:
                        seconds[index] += time.perf_counter() - start
                        tokens[index] += len(job.ids) - before
            for engine, job in zip(engines, jobs, strict=True):
                while not job.has_ended:
                    engine.step()
            if "json_schema" in held and jobs[1].result().finish_reason == "stop":
                jsonschema.validate(json.loads(jobs[1].text), SCHEMA)
            assert held != {"regex": "(?s:.*)"} or jobs[0].ids == jobs[1].result().ids
        free, kept = (count / each for count, each in zip(tokens, seconds, strict=True))
        print_row(name, rate(free), rate(kept), f"{kept / free - 1:+.1%}")
