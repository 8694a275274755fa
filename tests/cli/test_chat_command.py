import io
import json
import os
import signal
import sys
from contextlib import redirect_stdout
from unittest import mock

import pytest
from tiny import byte_tokenizer
from vision_models import asked, picture, save_tiny_vlm

import fewbits as fb
from fewbits.checkpoints.images import load_processor
from fewbits.cli.commands import chat
from fewbits.cli.render import reply as shown
from fewbits.cli.render.terminal import print_piece
from fewbits.runtime import conversation as replies


@pytest.fixture
def stdin(monkeypatch):
    def give(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=""))

    return give


def test_generate_reads_its_prompt_from_stdin(run, tiny_folder, stdin):
    def text(*prompt):
        status, out, err = run("generate", tiny_folder, *prompt, "--json", "--max-new-tokens", 9)
        return json.loads(out)["text"] if status == 0 else err

    expected = text("Two\nlines")
    for data, prompt in (b"Two\nlines\n", ()), (b"\xef\xbb\xbfTwo\r\nlines\r\n\r\n", ("-",)):
        stdin(data)
        assert text(*prompt) == expected
    for data, cause in (b" \n", "empty"), (b"\xff", "not UTF-8"):
        stdin(data)
        assert cause in text()


def test_every_draft_gives_the_same_reply(run, tiny_folder):
    options = "generate", tiny_folder, "Hi", "--weights", "int4", "--max-new-tokens", 30, "--draft"
    results = [run(*options, draft)[:2] for draft in ("none", "LOOKUP", tiny_folder)]
    assert results == [(0, results[0][1])] * 3


def test_chat_remembers_until_it_is_reset(run, tiny_folder, stdin, monkeypatch):
    stdin(b"\xef\xbb\xbfA \\\r\nb\r\n\r\nA \\\nb\n/RESET\nA \\\nb\n/exit\nnever\n")
    pieces, prompts, reply = [], [], replies.reply
    monkeypatch.setattr(
        replies, "reply", lambda *a, **k: prompts.append(a[1].ids) or reply(*a, **k)
    )
    monkeypatch.setattr(chat, "_note", lambda _: pieces.append("<a note>"))
    with mock.patch.object(shown, "print_piece", pieces.append):
        assert run("chat", tiny_folder, "--max-new-tokens", 8)[0] == 0
    first, _, _, third, _ = "".join(pieces).split("<a note>")  # Each reply and /reset has one.
    alone = run("generate", tiny_folder, "A \nb", "--max-new-tokens", 8, "--json")[1]
    assert first == third == json.loads(alone)["text"]
    assert prompts[0] == prompts[2] == prompts[1][: len(prompts[0])] != prompts[1]


def test_ctrl_c_stops_only_the_reply(run, tiny_folder, stdin):
    stdin(b"One\nTwo\n")
    pieces = []

    def pressing(text):
        pieces.append(text)
        if len(pieces) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    with mock.patch.object(shown, "print_piece", pressing):
        status, _, err = run("chat", tiny_folder, "--max-new-tokens", 20, "--system", "Be brief")
    assert (status, len(pieces)) == (0, 3 + 1 + 20)
    assert err.index("was stopped") < err.index("cut at 20 tokens")


def test_a_system_prompt_that_fills_the_context_is_refused(run, tiny_folder):
    assert "too short" in run("chat", tiny_folder, "--system", "x" * 100)[2]


def test_help_is_not_sent_to_the_model(run, tiny_folder, stdin):
    stdin(b"/Help\n")
    status, out, err = run("chat", tiny_folder)
    assert (status, out) == (0, "")
    assert "/reset" in err


def test_an_unknown_command_is_not_sent_to_the_model(run, tiny_folder, stdin):
    stdin(b"/set x\n/reset now\n//set x\n/etc/hosts\n")
    with mock.patch.object(replies, "reply", wraps=replies.reply) as reply:
        status, _, err = run("chat", tiny_folder, "--max-new-tokens", 1)
    assert (status, err.count("unknown command")) == (0, 2)
    tokenizer, ids = byte_tokenizer(), reply.call_args.args[1].ids
    assert reply.call_count == 2
    assert tokenizer.decode(ids).startswith("<s>/set x</s>")
    assert "<s>/etc/hosts</s>" in tokenizer.decode(ids)


def test_a_float_model_says_how_to_quantize_it(run, tiny_folder):
    arguments = "generate", tiny_folder, "Hi", "--max-new-tokens", 1
    assert "is not quantized, and runs as it is" in run(*arguments)[2]
    assert "fewbits quantize" not in run(*arguments, "--weights", "int8")[2]


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("weights", [(), ("--weights", "int8", "--compute", "fp32")])
def test_both_commands_show_images(run, stdin, kind, weights):
    model = save_tiny_vlm("vlm", kind)
    for seed, name in enumerate(["a photo.PNG", "b.png"]):
        picture(seed).save(name)
    options = *weights, "--max-new-tokens", 8
    _, out, _ = run(
        "generate", "vlm", "What?", "--image", "a photo.PNG", "--image", "b.png", *options
    )
    processor = load_processor("vlm")
    inputs = asked(processor, picture(0), picture(1), question="What?")
    model = fb.quantize_model(model, fb.Recipe("int8", compute=None)) if weights else model
    ids = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    with redirect_stdout(expected := io.StringIO()):
        print_piece(processor.tokenizer.decode(ids, skip_special_tokens=True))
    assert out == expected.getvalue() + "\n"
    stdin(b"/image 'a photo.PNG'\r\n/IMAGE b.png\nWhat?\n")
    assert run("chat", "vlm", *options)[:2] == (0, out + "\n")


def test_an_image_that_cannot_be_shown_is_named(run, stdin, tiny_folder):
    picture().save("a.png")
    for image, cause in ("none.png", "no file none.png"), ("a.png", "has no vision tower"):
        status, _, err = run("generate", tiny_folder, "Hi", "--image", image)
        assert (status != 0, cause in err) == (True, True)
        stdin(f"/image {image}\nHi\n".encode())
        status, _, err = run("chat", tiny_folder)
        assert (status != 0, cause in err) == (True, True)
