"""Turning texts into an embedder's or a cross-encoder's tokens, as sentence-transformers does."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from fewbits.contents.pipeline import Pipeline
from fewbits.errors import InputError

# Cutting a text changes no more than its last tokens. WordPiece's words have up to 100.
_SPARE_TOKENS = 128
_CHARACTERS_A_TOKEN = 8  # the first guess at how much of a long text is needed
_CHARACTER_BYTES = 4


class Frame(NamedTuple):
    """The tokens that go before and after every text."""

    before: list[int]
    after: list[int]

    def __call__(self, ids: list[int]) -> list[int]:
        return [*self.before, *ids, *self.after]

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)


class TextEncoder:
    """Applies a description's prompts, case and chat template, and cuts what is too long."""

    def __init__(self, tokenizer: Any, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._lowers = pipeline.do_lower_case and not tokenizer.is_fast
        is_normalized = pipeline.do_lower_case and tokenizer.is_fast
        self._tokenizer = _lower_casing(tokenizer) if is_normalized else tokenizer
        self._cuts_start = tokenizer.truncation_side == "left"
        self._special = self.frame("")

    def _bare(self, text: str) -> list[int]:
        return [*self._tokenize(text, add_special_tokens=False)["input_ids"]]

    def _tokenize(self, *texts: str, **options: object) -> Any:
        cased = (text.lower() if self._lowers else text for text in texts)
        return self._tokenizer(*cased, verbose=False, **options)

    def _whole(self, text: str, prompt: str) -> list[int]:
        if self._pipeline.chat_template is not None:
            return self._chat(prompt, user=text)
        return [*self._tokenize(prompt + text)["input_ids"]]

    def _chat(self, prompt: str, **texts: str) -> list[int]:
        options = dict(self._pipeline.chat_template or {})
        in_parts = options.pop("format", None) == "structured"
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in (({"system": prompt} if prompt else {}) | texts).items()
        ]
        if not self._tokenizer.chat_template:
            raise InputError("this model's texts go through a chat template, which it lacks")
        return self._bare(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def frame(self, prompt: str) -> Frame:
        return _frame(self._whole("", prompt), self._whole("a b", prompt))

    def unframed(self, text: str, prompt: str) -> list[int]:
        """Returns the tokens that a text has within its frame."""
        (before, after), ids = self.frame(prompt), self._whole(text, prompt)
        return ids[len(before) : len(ids) - len(after)]

    def encode(self, text: str, prompt: str, most: int) -> list[int]:
        """Returns a text's tokens. Those of a long text are only enough to be `cut` to `most`."""
        if len(text) > _CHARACTERS_A_TOKEN * (most + _SPARE_TOKENS):
            most += self.frame(prompt).size
            text = self._enough(text, most, partial(self._whole, prompt=prompt))
        return self._whole(text, prompt)

    def _enough(self, text: str, most: int, ids_of: Callable[[str], list[int]]) -> str:
        """Returns a part of a text that has well over `most` tokens, or else all of it."""
        characters = _CHARACTERS_A_TOKEN * (most + _SPARE_TOKENS)
        while characters < len(text):
            part = text[-characters:] if self._cuts_start else text[:characters]
            if len(ids_of(part)) > most + _SPARE_TOKENS:
                return part
            characters *= 4
        return text

    def cut(self, ids: list[int], most: int, frame: Frame | None = None) -> list[int]:
        """Returns at most this many tokens, which keep the special ones at their ends."""
        if len(ids) <= most:
            return ids
        before, after = frame or self._special
        if most <= len(before) + len(after):
            raise InputError(f"{most} tokens leave no room for a text; raise the context")
        if self._cuts_start:
            return before + ids[len(before) - most :]
        return ids[: most - len(after)] + after

    def pairs(
        self, query: str, passages: Iterable[str], most: int, most_of_passage: int | None = None
    ) -> Iterator[tuple[dict[str, list[int]], bool]]:
        """Yields a cross-encoder's inputs for each passage, and whether `most` cut them."""
        query, prompt = self._enough(query, most, self._bare), self._pipeline.prompt
        if self._pipeline.chat_template is None:
            pair = partial(self._plain_pair, prompt + query, len(self._bare(prompt + query)))
        else:
            # An empty passage would leave the template's last space to be taken for its end.
            frame = _frame(*(self._chat(prompt, query=query, document=x) for x in ("a", "b c")))
            pair = partial(self._chat_pair, query, frame)
        for passage in passages:
            yield pair(self._enough(passage, most, self._bare), most, most_of_passage)

    def _plain_pair(
        self, query: str, query_size: int, passage: str, most: int, most_of_passage: int | None
    ) -> tuple[dict[str, list[int]], bool]:
        """Cuts the longer text first, as the tokenizer would.

        The tokenizer's own truncation is a setting that all threads would share.
        """
        texts = ([text.lower() if self._lowers else text] for text in (query, passage))
        # Outside a batch, an empty passage would be taken for no passage.
        both = self._tokenizer(*texts, verbose=False, return_special_tokens_mask=True)
        (is_special,) = both.pop("special_tokens_mask")
        both.pop("attention_mask", None)
        places = [index for index, flag in enumerate(is_special) if not flag]
        first, second = places[:query_size], places[query_size:]
        sizes = [len(first), min(len(second), most_of_passage or len(second))]
        if is_cut := sum(sizes) > (room := most - sum(is_special)):
            if room < 2:
                raise InputError(f"{most} tokens leave no room for a text; raise the context")
            shorter = int(sizes[0] > sizes[1])
            sizes[shorter] = min(sizes[shorter], room // 2)
            sizes[1 - shorter] = room - sizes[shorter]
        dropped = {
            index
            for own, size in zip((first, second), sizes, strict=True)
            for index in (own[: len(own) - size] if self._cuts_start else own[size:])
        }
        kept = [index for index in range(len(is_special)) if index not in dropped]
        return {name: [row[i] for i in kept] for name, (row,) in both.items()}, is_cut

    def _chat_pair(
        self, query: str, frame: Frame, passage: str, most: int, most_of_passage: int | None
    ) -> tuple[dict[str, list[int]], bool]:
        ids = self._chat(self._pipeline.prompt, query=query, document=passage)
        if most_of_passage:
            ids = self.cut(ids, frame.size + most_of_passage, frame)
        return {"input_ids": self.cut(ids, most, Frame([], frame.after))}, len(ids) > most

    def unpooled(self, prompt: str) -> int:
        """Returns how many tokens at the start of an input are left out of the pooling."""
        if self._pipeline.include_prompt or self._pipeline.chat_template is not None or not prompt:
            return 0
        ids = self._whole("", prompt)
        return len(ids) - (bool(ids) and ids[-1] in self._tokenizer.all_special_ids)

    def flaw(self, ids: list[int], most: int) -> str | None:
        """Returns the reason why this tokenizer cannot have made these ids, if there is one.

        Only the first `most` are decoded.
        """
        if min(ids) < 0:
            return "its ids start at 0"
        if max(ids) >= (size := len(self._tokenizer)):
            return f"its ids end at {size - 1}"
        before, after = special = self._special
        if self._pipeline.chat_template is not None:  # A template's start depends on the prompt.
            before = []
        end = len(ids) - len(after)
        if ids[: len(before)] != before or ids[end:] != after:
            return f"it makes every input {special(['...'])}".replace("'", "")  # type: ignore[list-item]
        # No other tokenizer's ids have both ends right by chance.
        if (before and after) or self._can_make(ids[len(before) : end][:most]):
            return None
        return "it would not split their text in this way"

    def _can_make(self, ids: list[int]) -> bool:
        """Tells whether the text of these ids has these ids, allowing for a cut at either end."""
        if self._tokenizer.unk_token_id in ids:  # The text is lost.
            return True
        text_of = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        # A cut may fall within a character, or within spaces that are split by what follows them.
        for _ in range(_CHARACTER_BYTES):
            text = text_of(ids)
            ids = ids[text.startswith("\ufffd") :]
            ids = ids[:-1] if text.endswith("\ufffd") or text[-1:].isspace() else ids
        # SentencePiece drops a space at the start.
        return not ids or any(self._bare(start + text_of(ids)) == ids for start in ("", " "))


def _frame(empty: list[int], full: list[int]) -> Frame:
    """Finds the frame from the tokens of a short or empty text and of another."""
    start = _shared(empty, full)
    end = _shared(empty[start:][::-1], full[start:][::-1])
    return Frame(empty[:start], empty[len(empty) - end :])


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))])


def _lower_casing(tokenizer: Any) -> Any:
    """Returns a copy that lowers the case of all but its special tokens."""
    from tokenizers import normalizers

    core = (tokenizer := copy.deepcopy(tokenizer)).backend_tokenizer
    others = [] if core.normalizer is None else [core.normalizer]
    core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    return tokenizer
