"""Answers a question from text files, with three models in one `fewbits serve`.

    fewbits serve HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
        cross-encoder/ms-marco-MiniLM-L6-v2 --weights int8
    python examples/rag.py "Which formats can a KV cache have?" docs/generation.md

It needs `pip install openai`.
"""

import argparse
import math
import os
from pathlib import Path

from openai import OpenAI

CANDIDATES = 20  # The embeddings choose so many passages, and the slower reranker orders them.
BATCH = 256


def passages_of(path: Path, words: int) -> list[str]:
    """Cuts a file into passages that overlap by a quarter."""
    text = path.read_text("utf-8-sig").split()
    starts = range(0, len(text), max(1, words * 3 // 4))
    return [f"{path.name}: {' '.join(text[start : start + words])}" for start in starts]


def cosine(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("question")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--passages", type=int, default=3, help="how many the model is shown")
    parser.add_argument("--words", type=int, default=100, help="the length of a passage")
    options = parser.parse_args()

    client = OpenAI(base_url=options.url, api_key=os.environ.get("FEWBITS_API_KEY", "unused"))
    models = {model.kind: model.id for model in client.models.list()}
    if missing := {"text", "embedding", "rerank"} - models.keys():
        parser.error(f"the server has no model of the kind {' or '.join(sorted(missing))}")
    if not (passages := [x for path in options.files for x in passages_of(path, options.words)]):
        parser.error("the files are empty")

    texts, vectors = [options.question, *passages], []
    for start in range(0, len(texts), BATCH):
        fields = {"model": models["embedding"], "extra_body": {"truncate": True}}
        answer = client.embeddings.create(input=texts[start : start + BATCH], **fields)
        vectors += [entry.embedding for entry in answer.data]
    order = sorted(range(1, len(texts)), key=lambda index: -cosine(vectors[0], vectors[index]))
    candidates = [texts[index] for index in order[:CANDIDATES]]

    body = {"query": options.question, "documents": candidates, "top_n": options.passages}
    ranked = client.post("/rerank", cast_to=object, body=body | {"model": models["rerank"]})
    best = [candidates[result["index"]] for result in ranked["results"]]
    for result, passage in zip(ranked["results"], best, strict=True):
        print(f"{result['relevance_score']:.2f} {passage}")
    print()

    prompt = "\n\n".join([*best, f"Answer from the passages above. {options.question}"])
    messages = [{"role": "user", "content": prompt}]
    fields = {"temperature": 0, "max_tokens": 200, "reasoning_effort": "none", "stream": True}
    for chunk in client.chat.completions.create(model=models["text"], messages=messages, **fields):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
