"""Three kinds of text on which to measure loss, each as windows of 512 token ids."""

import importlib
import inspect
import os
from pathlib import Path

import torch
import transformers
from models import HUB_IDS, MEDIUM

import fewbits as fb

WINDOW = 512
_MODULES = [
    "argparse", "configparser", "difflib", "fractions", "heapq", "pickle", "shutil", "tarfile",
]  # fmt: skip
_WRITER = HUB_IDS[MEDIUM]
_REQUESTS = [
    "How do I keep basil alive on a windowsill?",
    "Write a short letter asking my landlord to fix the heating.",
    "Why is the sky red at sunset?",
    "Plan two days in Lisbon for someone who hates museums.",
    "What is the difference between a stock and a bond?",
    "Tell me a bedtime story about a lighthouse.",
    "I have an interview tomorrow and cannot sleep. Any advice?",
    "Explain how vaccines work to a ten-year-old.",
    "Give me a recipe that uses stale bread.",
    "What caused the fall of the Western Roman Empire?",
    "Should I learn the piano or the guitar first?",
    "A train covers 180 km in two and a half hours. How fast is it going?",
    "Suggest names for a bakery, and say why each works.",
    "How do I train for my first 10 km race?",
    "What should I check before buying a used car?",
    "Make the case for and against a four-day week.",
    "How does a refrigerator keep things cold?",
    "Write a poem about the first snow.",
    "My laptop is slow. What can I do?",
    "What are good habits for learning a language?",
    "Describe how bees make honey.",
    "Help me apologize to a friend whose birthday I forgot.",
    "What are the rules of chess, in brief?",
    "How can I spend less on groceries?",
]


def data_file(name: str) -> Path:
    if "FEWBITS_TEST_DATA" not in os.environ:
        raise SystemExit("set FEWBITS_TEST_DATA; see docs/development.md")
    return Path(os.environ["FEWBITS_TEST_DATA"], name)


def wikitext_file(split: str) -> Path:
    return data_file(f"wikitext-2/{split}.txt")


def wikitext(split: str = "test") -> str:
    return wikitext_file(split).read_text(encoding="utf-8")


def prose(tokenizer, split: str = "test", windows: int = 8) -> torch.Tensor:
    """Returns the first windows of a split of WikiText-2."""
    ids = tokenizer(wikitext(split), verbose=False).input_ids
    return torch.tensor(ids[: windows * WINDOW]).view(windows, WINDOW)


def code(tokenizer) -> torch.Tensor:
    """Returns one window from the middle of each of eight modules of Python's standard library."""
    sources = (inspect.getsource(importlib.import_module(name)) for name in _MODULES)
    halves = (tokenizer(text[len(text) // 2 :], verbose=False).input_ids for text in sources)
    return torch.tensor([ids[:WINDOW] for ids in halves])


def write_replies() -> list[str]:
    """Returns a small chat model's replies to the requests, sampled with a fixed seed."""
    writer = fb.quantize_model(fb.load_model(_WRITER), "int8:g32", "nearest")
    writer_tokenizer = transformers.AutoTokenizer.from_pretrained(_WRITER, padding_side="left")
    chats = [[{"role": "user", "content": request}] for request in _REQUESTS]
    prompts = writer_tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    generator = torch.Generator().manual_seed(0)
    ids = fb.generate(writer, **prompts, max_new_tokens=256, do_sample=True, generator=generator)
    new_ids = ids[:, prompts.input_ids.shape[1] :]
    return writer_tokenizer.batch_decode(new_ids, skip_special_tokens=True)


def chat(tokenizer, replies: list[str]) -> torch.Tensor:
    """Returns eight windows of requests and replies, in the chat template if there is one."""
    pairs = [*zip(_REQUESTS, replies, strict=True)]
    if tokenizer.chat_template:
        chats = [
            [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
            for request, reply in pairs
        ]
        text = "".join(tokenizer.apply_chat_template(chats, tokenize=False))
    else:
        text = "".join(f"User: {request}\n\nAssistant: {reply}\n\n" for request, reply in pairs)
    return torch.tensor(tokenizer(text, verbose=False).input_ids[: 8 * WINDOW]).view(8, WINDOW)
