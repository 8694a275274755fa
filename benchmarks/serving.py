"""Times `fewbits serve` beside llama.cpp's server, with one client and with eight.

Both run the same codes and scales. llama.cpp's settings are chosen by a short trial of each. Every
measurement starts a new server, so that none has seen its prompts before.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen

import torch
import transformers
from llama_peer import write_gguf
from prompts import PROMPTS
from speculation import decode
from timing import against, describe_machine, print_header, print_row, smollm, wait_until_idle

import fewbits as fb
from fewbits.inference.chat import prompt_ids

ALL = [prompt for same_place in zip(*PROMPTS.values(), strict=True) for prompt in same_place]
CLIENTS = 8
_TRIAL_TOKENS = 48
_NGRAMS = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
_DRAFT = "-md {draft} --spec-draft-n-max"
_SPECULATION = [
    f"--spec-type ngram-simple {_NGRAMS}",
    "--spec-type ngram-mod",
    f"--spec-type draft-simple {_DRAFT} 3",
    f"--spec-type draft-simple {_DRAFT} 7 --spec-draft-p-min 0.6",
    f"--spec-type ngram-simple,draft-simple {_NGRAMS} {_DRAFT} 3",
]


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_token: float  # the seconds until it came
    decode: float  # the seconds from then to the end


class Run(NamedTuple):
    replies: list[Reply]
    seconds: float

    @property
    def decode_rate(self) -> float:
        return sum(r.tokens - 1 for r in self.replies) / sum(r.decode for r in self.replies)

    @property
    def whole_rate(self) -> float:
        return sum(reply.tokens for reply in self.replies) / self.seconds

    @property
    def first_token(self) -> float:
        return statistics.median(reply.first_token for reply in self.replies)


@contextmanager
def started(command: list[str]) -> Iterator[str]:
    """Starts a server on a free local port, and gives its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*command, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not _is_ready(url):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(command)} ended:\n{log.read()}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()
            server.wait()


def _is_ready(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/health"):
        return True
    return False


def ask(url: str, tokens: int, prompt: str) -> Reply:
    """Streams a greedy reply. The client is bare, since it shares the cores with the server."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    start, first, text = time.perf_counter(), None, ""
    with urlopen(request) as lines:
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            first = first or (time.perf_counter() if text else None)
    counts = event["usage"]["prompt_tokens"], event["usage"]["completion_tokens"]
    return Reply(text, *counts, first - start, time.perf_counter() - first)


def measure(command: list[str], clients: int, prompts: list[str], tokens: int) -> Run:
    with started(command) as url, ThreadPoolExecutor(clients) as pool:
        ask(url, 8, "Hello.")
        start = time.perf_counter()
        replies = [*pool.map(partial(ask, url, tokens), prompts)]
        return Run(replies, time.perf_counter() - start)


def measure_their_best(server: Path, folder: Path, clients: int, tokens: int) -> tuple[str, Run]:
    """Tries flash attention and the shared cache first, and then each kind of speculation."""
    threads = torch.get_num_threads()

    def command(settings: str) -> list[str]:
        settings += f" -t {threads} -np {clients} -c {512 * clients}"
        words = (word.format(draft=folder / "draft.gguf") for word in settings.split())
        return [str(server), "-m", str(folder / "model.gguf"), *words]

    rates: dict[str, float] = {}

    def best_with(candidates: list[str]) -> str:
        for settings in candidates:
            run = measure(command(settings), clients, ALL[: max(6, clients)], _TRIAL_TOKENS)
            rates[settings] = run.decode_rate if clients == 1 else run.whole_rate
            print(f"{clients} at once, {settings}: {rates[settings]:.1f}", file=sys.stderr)
        return max(rates, key=rates.get)

    caches = ["", " -kvu"] if clients > 1 else [""]
    plain = best_with([f"-fa {flash}{cache}" for flash in ("on", "off") for cache in caches])
    best = best_with([f"{plain} {speculation}" for speculation in _SPECULATION])
    return best.format(draft="135M"), measure(command(best), clients, ALL, tokens)


def measure_in_turns(serve: list[str], folder: Path, tokens: int) -> tuple[Run, Run]:
    """Gives each prompt to our server and then to `fb.generate`, so that noise affects both."""
    model = fb.load_model(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")

    def generate(prompt: str) -> Reply:
        start, ids = time.perf_counter(), prompt_ids(tokenizer, prompt, model.config)
        new, seconds = decode(model, ids, tokens, "lookup")
        text, whole = tokenizer.decode(new, skip_special_tokens=True), time.perf_counter() - start
        wait_until_idle()
        return Reply(text, len(ids), len(new), whole - seconds, seconds)

    with started(serve) as url:
        pairs = [(ask(url, tokens, prompt), generate(prompt)) for prompt in ["Hello.", *ALL]]
    served, direct = ([*replies] for replies in zip(*pairs[1:], strict=True))
    return Run(served, _seconds(served)), Run(direct, _seconds(direct))


def _seconds(replies: list[Reply]) -> float:
    return sum(reply.first_token + reply.decode for reply in replies)


def write_models(folder: Path, size: str) -> None:
    """Q4_0 is llama.cpp's fastest type of this size, and Q8_0 makes its draft guess best."""
    for name, source, format in ("draft", "135M", "int8:g32"), ("model", size, "int4:g32"):
        if not (folder / f"{name}.gguf").exists():
            model = fb.quantize_model(fb.load_model(smollm(source)), format, "search")
            tokenizer = transformers.AutoTokenizer.from_pretrained(smollm(source))
            fb.save_model(model, folder / name, tokenizer=tokenizer)
            write_gguf(model, folder / f"{name}.gguf")


def require_same_replies(expected: Run, ours: list[Run], theirs: list[Run]) -> None:
    """llama.cpp rounds otherwise, so only the starts of most of its replies must be the same."""
    for run in ours:
        assert [r[:3] for r in run.replies] == [r[:3] for r in expected.replies]
    for run in theirs:
        pairs = [*zip(run.replies, expected.replies, strict=True)]
        assert all(a.prompt_tokens == b.prompt_tokens for a, b in pairs)
        assert sum(a.text[:24] == b.text[:24] for a, b in pairs) > len(pairs) / 2


def ratio(ours: float, theirs: float, target: float | None, at_most: bool = False) -> str:
    return f"{ours:.3g}: {ours / theirs:.2f}x {against(ours / theirs, target, at_most)}".strip()


def report_one_client(server: Path, folder: Path, serve: list[str], tokens: int) -> Run:
    settings, theirs = measure_their_best(server, folder, 1, tokens)
    drafted = measure([*serve, "--draft", smollm("135M")], 1, ALL, tokens)
    lookup, direct = measure_in_turns(serve, folder, tokens)
    require_same_replies(direct, [drafted, lookup], [theirs])
    print_header("One client", "Decode, tokens/s", "With prefill", "First token, s")
    rates = theirs.decode_rate, theirs.whole_rate, theirs.first_token
    print_row(f"llama.cpp, `{settings}`", *(f"{rate:.3g}" for rate in rates))
    for name, run, target in ("`lookup`", lookup, None), ("the 135M", drafted, 1.7):
        print_row(
            f"fewbits, {name}",
            ratio(run.decode_rate, theirs.decode_rate, target),
            ratio(run.whole_rate, theirs.whole_rate, None),
            ratio(run.first_token, theirs.first_token, None),
        )
    print(f"\nHTTP over fb.generate: {ratio(lookup.whole_rate, direct.whole_rate, 0.95)}\n")
    return direct


def report_many_clients(
    server: Path, folder: Path, serve: list[str], tokens: int, expected: Run
) -> None:
    settings, theirs = measure_their_best(server, folder, CLIENTS, tokens)
    ours = measure(serve, CLIENTS, ALL, tokens)
    require_same_replies(expected, [ours], [theirs])
    print_header(f"{CLIENTS} clients", "Tokens/s, with prefill", "First token, s")
    print_row(f"llama.cpp, `{settings}`", f"{theirs.whole_rate:.3g}", f"{theirs.first_token:.3g}")
    print_row(
        "fewbits, `lookup`",
        ratio(ours.whole_rate, theirs.whole_rate, 2),
        ratio(ours.first_token, theirs.first_token, 1, at_most=True),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="llama-server, built for this processor")
    parser.add_argument("--size", default="1.7B", help="of SmolLM2")
    parser.add_argument("--tokens", type=int, default=128, help="the most of a reply")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="holds the quantized models")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        write_models(folder, arguments.size)
        serve = [sys.executable, "-m", "fewbits", "serve", str(folder / "model")]
        given = arguments.server, folder, serve, arguments.tokens
        report_many_clients(*given, report_one_client(*given))


if __name__ == "__main__":
    main()
