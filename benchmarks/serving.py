"""Times `fewbits serve` beside llama.cpp's server, with one client and with eight.

Both run the same codes and scales. llama.cpp's settings are chosen by a short trial of each. Every
measurement starts a new server, so that none has seen its prompts before.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import jsonschema
import torch
from http_client import Reply, Run, ask, ask_all, started
from model_files import ModelFiles
from models import HUB_IDS, LARGE, SMALL
from prompts import PROMPTS
from speculation import decode
from tables import print_header, print_row, rate, ratio

import fewbits as fb
from fewbits.runtime.chat import prompt_ids

SERVER = Path(__file__).parents[1] / "build/llama.cpp/bin/llama-server"
ALL = [prompt for same_place in zip(*PROMPTS.values(), strict=True) for prompt in same_place]
CLIENTS, TOKENS = 8, 64
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 30},
        "kind": {"enum": ["question", "writing", "code", "data"]},
        "short_answer": {"type": "string", "maxLength": 160},
        "needs_more_detail": {"type": "boolean"},
    },
    "required": ["topic", "kind", "short_answer", "needs_more_detail"],
    "additionalProperties": False,
}
_TRIAL_TOKENS, _SCHEMA_TOKENS = 32, 256
_COLUMNS = (
    "All tokens/s, with prefill",
    "A client's decode, tokens/s",
    "Median time to first token, s",
)
_NGRAMS = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
_DRAFT = "-md {draft} --spec-draft-n-max"
_SPECULATION = [
    f"--spec-type ngram-simple {_NGRAMS}",
    "--spec-type ngram-mod",
    f"--spec-type draft-simple {_DRAFT} 3",
    f"--spec-type draft-simple {_DRAFT} 7 --spec-draft-p-min 0.6",
    f"--spec-type ngram-simple,draft-simple {_NGRAMS} {_DRAFT} 3",
]


def measure(
    command: list[str], clients: int, prompts: list[str], tokens: int, schema: dict | None = None
) -> Run:
    with started(command) as (url, _):
        return ask_all(url, clients, prompts, tokens, schema)


def their_best(
    model: Path, draft: Path, clients: int, schemas: list[dict | None]
) -> Iterator[tuple[str, list[str]]]:
    """Yields llama.cpp's best settings and their command, for each schema or none.

    It tries flash attention and the unified cache first, and then each kind of speculation.
    """

    def command(settings: str) -> list[str]:
        settings += f" -t {torch.get_num_threads()} -np {clients} -c {512 * clients}"
        words = (word.format(draft=draft) for word in settings.split())
        return [str(SERVER), "-m", str(model), *words]

    @cache
    def speed(settings: str, index: int) -> float:
        prompts = ALL[: max(6, clients)]
        run = measure(command(settings), clients, prompts, _TRIAL_TOKENS, schemas[index])
        found = run.decode_rate if clients == 1 else run.whole_rate
        print(f"{clients} at once, {settings}: {found:.1f}", file=sys.stderr)
        return found

    caches = ["", " -kvu"] if clients > 1 else [""]
    plains = [f"-fa {flash}{unified}" for flash in ("on", "off") for unified in caches]
    plain = max(plains, key=partial(speed, index=0))
    for index in range(len(schemas)):
        candidates = plain, *(f"{plain} {speculation}" for speculation in _SPECULATION)
        best = max(candidates, key=partial(speed, index=index))
        yield best.format(draft="135M"), command(best)


def in_process(folder: Path, tokenizer: object) -> Callable[[str], Reply]:
    """Returns a function that answers a prompt through `fb.generate`, as our server would."""
    model = fb.load_model(folder)

    def generate(prompt: str) -> Reply:
        start, ids = time.perf_counter(), prompt_ids(tokenizer, prompt, None)
        new, seconds = decode(model, ids, TOKENS, "lookup")
        text, whole = tokenizer.decode(new, skip_special_tokens=True), time.perf_counter() - start
        return Reply(text, len(ids), len(new), whole - seconds, seconds)

    return generate


def in_turns(commands: list[list[str]], generate: Callable[[str], Reply]) -> list[Run]:
    """Gives each prompt to each server and then to `generate`, so that noise affects all alike."""
    with ExitStack() as stack:
        urls = [stack.enter_context(started(command))[0] for command in commands]
        rivals = [*(partial(ask, url, TOKENS) for url in urls), generate]
        replies: list[list[Reply]] = [[] for _ in rivals]
        for prompt in "Hello.", *ALL:
            for rival, own in zip(rivals, replies, strict=True):
                time.sleep(0.1)  # This lets the previous rival's threads stop spinning.
                own.append(rival(prompt))
    return [Run(own[1:], sum(r.first_token + r.decode for r in own[1:])) for own in replies]


def require_same_replies(expected: Run, ours: list[Run], theirs: Run) -> None:
    """llama.cpp rounds otherwise, so only the starts of most of its replies must be the same."""
    for run in ours:
        assert [r[:3] for r in run.replies] == [r[:3] for r in expected.replies]
    pairs = [*zip(theirs.replies, expected.replies, strict=True)]
    assert all(a.prompt_tokens == b.prompt_tokens for a, b in pairs)
    assert sum(a.text[:24] == b.text[:24] for a, b in pairs) > len(pairs) / 2


def print_runs(first: object, settings: str, theirs: Run, ours: dict[str, Run]) -> None:
    cells = rate(theirs.whole_rate), rate(theirs.decode_rate), f"{theirs.first_token:.2f}"
    print_row(first, f"llama.cpp, `{settings}`", *cells)
    for name, run in ours.items():
        print_row(
            *("", name),
            f"{rate(run.whole_rate)}: {ratio(run.whole_rate, theirs.whole_rate)}",
            f"{rate(run.decode_rate)}: {ratio(run.decode_rate, theirs.decode_rate)}",
            f"{run.first_token:.2f}: {ratio(run.first_token, theirs.first_token, True)}",
        )


def rivals(keep: Path) -> tuple[ModelFiles, list[str], tuple[Path, Path]]:
    """Returns the files, our command, and llama.cpp's model and draft."""
    # Q4_0 is llama.cpp's fastest type of this size, and Q8_0 makes its draft guess best.
    folder, model = (files := ModelFiles(keep, LARGE)).rounded("int4:g32")
    draft = ModelFiles(keep, SMALL).rounded("int8:g32")[1]
    return files, [sys.executable, "-m", "fewbits", "serve", str(folder)], (model, draft)


def one_client(keep: Path) -> None:
    files, serve, their_files = rivals(keep)
    print_header("Clients", "Server", *_COLUMNS)
    ((settings, command),) = their_best(*their_files, 1, [None])
    commands = [command, serve, [*serve, "--draft", HUB_IDS[SMALL]]]
    theirs, lookup, drafted, direct = in_turns(
        commands, in_process(Path(serve[-1]), files.tokenizer)
    )
    require_same_replies(direct, [lookup, drafted], theirs)
    ours = {"fewbits": lookup, "fewbits, `--draft` 135M": drafted, "`fb.generate`, no HTTP": direct}
    print_runs(1, settings, theirs, ours)


def eight_clients(keep: Path) -> None:
    _, serve, their_files = rivals(keep)
    (settings, command), held = their_best(*their_files, CLIENTS, [None, SCHEMA])
    print_header("Clients", "Server", *_COLUMNS)
    theirs, ours = (measure(each, CLIENTS, ALL, TOKENS) for each in (command, serve))
    require_same_replies(ours, [], theirs)
    print_runs(CLIENTS, settings, theirs, {"fewbits": ours})

    # We send forced tokens before the prefill, so the time to the first one would mean nothing.
    print_header("With a schema", "Tokens", _COLUMNS[0], "Replies a minute")
    theirs, ours = (
        measure(each, CLIENTS, ALL, _SCHEMA_TOKENS, SCHEMA) for each in (held[1], serve)
    )
    for name, run in (f"llama.cpp, `{held[0]}`", theirs), ("fewbits", ours):
        for reply in run.replies:
            jsonschema.validate(json.loads(reply.text), SCHEMA)
        cells = [rate(run.whole_rate), rate(60 * len(ALL) / run.seconds)]
        if run is ours:
            ratios = ratio(run.whole_rate, theirs.whole_rate), ratio(theirs.seconds, run.seconds)
            cells = [*map(": ".join, zip(cells, ratios, strict=True))]
        print_row(name, sum(reply.tokens for reply in run.replies), *cells)
