"""Ollama imports our GGUF files and runs them, by the very command that fewbits prints.

`make ollama` runs this. It takes `ollama` from $OLLAMA or the PATH. conda-forge has it:

    micromamba create -p ./ollama -c conda-forge "ollama=*=cpu*"
    make ollama OLLAMA=ollama/bin/ollama
"""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
import transformers
from gguf_models import outputs
from sentence_transformers import SentenceTransformer

import fewbits as fb

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_thread": torch.get_num_threads()}
QUICK = "--method", "search", "--max-tokens", 512


class Ollama:
    """A server of our own, with its own home and models, on a free port of this machine."""

    def __init__(self, program, home):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.environment = {
            "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": self.address,
            "OLLAMA_NO_CLOUD": "1",
        }
        self.log = home / "server.log"
        with self.log.open("w") as log:
            command = [program, "serve"]
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)

    def wait(self):
        # Its log shows that this server has the port, and not some other program.
        while f"Listening on {self.address}" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.2)

    def ask(self, path, **body):
        data = json.dumps(body | {"stream": False}).encode()
        request = Request(f"http://{self.address}/api/{path}", data)
        with build_opener(ProxyHandler({})).open(request, timeout=600) as response:
            return json.load(response)

    def paste(self, screen, typed=""):
        """Runs the printed command in a shell, and returns its output."""
        command = screen.splitlines()[-1].removeprefix("In Ollama: ")
        done = subprocess.run(
            command, shell=True, env=self.environment, input=typed, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-1000:] + self.log.read_text()[-3000:]
        return done.stdout


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if (program := shutil.which(os.environ.get("OLLAMA") or "ollama")) is None:
        pytest.fail(f"Ollama is not installed.\n{__doc__}", pytrace=False)
    server = Ollama(Path(program).absolute(), tmp_path_factory.mktemp("ollama"))
    try:
        server.wait()
        yield server
    finally:
        server.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.process.wait(30)
        server.process.kill()


def test_a_chat(ollama, run):
    Path("my models").mkdir()
    path = "my models/Smol's chat.gguf"
    status, screen, err = run(
        "quantize", CHAT, "--to", "gguf", "--weights", "int8", "-o", path, *QUICK
    )
    assert status == 0, err
    question = "What is the capital of France?"
    assert ollama.paste(screen, question).strip()

    turn = [{"role": "user", "content": question}]
    reply = ollama.ask("chat", model="smol-s-chat", messages=turn, options=GREEDY)
    assert "Paris" in reply["message"]["content"]
    assert reply["done_reason"] == "stop"
    assert ollama.ask("show", model="smol-s-chat")["details"]["quantization_level"] == "Q8_0"
    # With the system message given, Ollama's template makes the same prompt as the model's own.
    turn.insert(0, {"role": "system", "content": "Answer briefly."})
    reply = ollama.ask("chat", model="smol-s-chat", messages=turn, options=GREEDY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    assert reply["prompt_eval_count"] == len(prompt)


def test_a_base_model_in_k_quants(ollama, run):
    source, text = "EleutherAI/pythia-160m", "1, 2, 3, 4, 5, 6, 7,"
    status, screen, err = run(
        "quantize", source, "--to", "gguf", "--weights", "q6_k", "-o", "base.gguf", *QUICK
    )
    assert status == 0, err
    ollama.paste(screen.replace(" && ollama run base", ""))  # It would write for ever.
    reply = ollama.ask("generate", model="base", prompt=text, options=GREEDY | {"num_predict": 4})
    assert reply["response"] == " 8, 9,"
    assert ollama.ask("show", model="base")["details"]["quantization_level"] == "Q6_K"


def test_embeddings(ollama, run):
    source = "sentence-transformers/all-MiniLM-L6-v2"
    status, screen, err = run("convert", source, "--to", "gguf", "-o", "mini.gguf")
    assert status == 0, err
    theirs = torch.tensor(json.loads(ollama.paste(screen)))
    ids = transformers.AutoTokenizer.from_pretrained(source)("A tensor is", return_tensors="pt")
    ours = outputs(fb.load_model(source), ids.input_ids).mean(0)
    assert torch.cosine_similarity(theirs, ours, 0) > 0.999
    # sentence-transformers cuts this model's texts at 256 tokens, and so must Ollama.
    text = "Paris is in France. " * 51 + "A tensor is an array of numbers. " * 24
    theirs = torch.tensor(ollama.ask("embed", model="mini", input=text)["embeddings"][0])
    expected = SentenceTransformer(source, device="cpu").encode(text, convert_to_tensor=True)
    assert torch.cosine_similarity(theirs, expected, 0) > 0.99
