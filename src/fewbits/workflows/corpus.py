"""Reads documents and chats from the start of a data file, or of a folder of them."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from fewbits.errors import InputError
from fewbits.numeric.choices import EFFORTS, Effort
from fewbits.runtime.text.chat_template import ChatTemplate, Message, UnshownToolsError
from fewbits.utils.files import require_unicode
from fewbits.workflows.pictures import Picture
from fewbits.workflows.records import READERS, kind_of, opened_text, start_of


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Message] | None = None


Document = str | Chat

# A folder's files take turns, each giving about a window of tokens. Only the start of a corpus is
# used, and that would otherwise all come from its first file.
_TURN_CHARACTERS = 2000
_LONGEST_LINE = 4_000_000  # A plain text's longer lines are broken.
CHARACTERS_A_TOKEN = 32  # No token is assumed to be longer, so only a text's start is tokenized.
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names
_CHAT_FIELDS = "messages", "conversations", "conversation"
_WHOLE_FIELDS = *_CHAT_FIELDS, "text", "content"
_PAIRED_FIELDS = ("prompt", "completion"), ("prompt", "response"), ("instruction", "output")
_QUERY_FIELDS = "query", "question", "sentence1"
_PASSAGE_FIELDS = (
    "passage", "passages", "document", "documents", "positive", "negative", "pos", "neg", "answer",
    "sentence2", "text",
)  # fmt: skip
_SYSTEM_FILES = "thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir"
_JSON_START = re.compile(r'[\[\s]*\{\s*"')
_OBJECTS_IN_ARRAY = re.compile(r"\[\s*\{")


def _refuse(_: Chat) -> str:
    raise InputError("this model has no chat template, so it takes only plain text")


class Corpus:
    """A file of text or records, or a folder. The constructor raises unless it has a document."""

    def __init__(self, path: Path, files: list[Path] | None = None) -> None:
        self.path, self.files = path, files_at(path) if files is None else files
        if not any(next(self._documents(file), None) for file in self.files):
            raise InputError(f"{path} is empty; give a file of text, or images")

    def text(self, characters: int, render: Callable[[Chat], str] = _refuse) -> str:
        """Returns at least this many characters from the start, or all that there are."""
        return _joined([*self._pieces(characters, render)])

    def ids(self, tokenizer: Any, count: int) -> list[int]:
        """Returns the first tokens for a language model. A chat has those that a server gives."""
        template = ChatTemplate(tokenizer)

        def render(chat: Chat) -> list[int]:
            with suppress(UnshownToolsError):  # The model never sees tools, so they do not matter.
                return template.ids(*chat, opens_reply=False)
            return template.ids(chat.messages, opens_reply=False)

        ids: list[int] = []
        for kind, pieces in groupby(self._pieces(CHARACTERS_A_TOKEN * count, render), type):
            if kind is str:
                text = _joined([*pieces])[: CHARACTERS_A_TOKEN * count]
                pieces = iter([tokenizer.encode(text, add_special_tokens=not ids, verbose=False)])
            for piece in pieces:
                ids += piece
                if len(ids) >= count:
                    return ids[:count]
        return ids

    def _pieces(self, characters: int, render: Callable[[Chat], Any]) -> Iterator[Any]:
        total, readers = 0, deque((file, self._documents(file)) for file in self.files)
        while readers and total < characters:
            (file, reader), turn_end = readers.popleft(), total + _TURN_CHARACTERS
            for document in reader:
                try:
                    yield document if isinstance(document, str) else render(document)
                except InputError as error:
                    raise InputError(f"{file} holds chats, but {error}") from None
                if (total := total + _length(document)) >= turn_end:
                    readers.append((file, reader))
                    break

    def _documents(self, file: Path) -> Iterator[Document]:
        kind = kind_of(file)
        if kind in READERS and (kind != ".json" or file == self.path):
            return _records(file, kind)
        # Records may have any name, and a folder of code has JSON files that hold no records.
        if _JSON_START.match(start := start_of(file)):
            with suppress(InputError):
                next(_records(file, ".json"), None)
                return _records(file, ".json")
        is_data = kind == ".json" and (start.startswith("[") or _OBJECTS_IN_ARRAY.search(start))
        return _records(file, kind) if is_data else _passages(file)


SampleSource = str | Corpus | Path | None  # A path is a safetensors file of the model's inputs.


@dataclass(frozen=True)
class Samples:
    """What the user gave to calibrate and to evaluate on."""

    evaluation: SampleSource
    is_built_in: bool  # whether `evaluation` is fewbits' own text, which not every model takes
    calibration: SampleSource
    context: int | None
    max_tokens: int
    calibration_tokens: int | None
    effort: Effort = EFFORTS["normal"]
    distills: bool = False
    calibration_images: list[Picture] = field(default_factory=list)
    evaluation_images: list[Picture] = field(default_factory=list)


def _length(document: Document) -> int:
    if isinstance(document, str):
        return len(document)
    return sum(len(str(value)) for message in document.messages for value in message.values())


def _joined(pieces: list[str]) -> str:
    return "".join([*(x if x.endswith("\n") else x + "\n\n" for x in pieces[:-1]), *pieces[-1:]])


def files_at(place: Path) -> list[Path]:
    """Returns a file itself, or the files under a folder, but for those that a system put there."""
    if not place.is_dir():
        return [place]
    found = []
    for path in sorted(place.iterdir()):
        if not path.name.startswith(".") and path.name.lower() not in _SYSTEM_FILES:
            is_folder = path.is_dir() and not path.is_symlink()
            found += files_at(path) if is_folder else [path] * path.is_file()
    return found


def _passages(file: Path) -> Iterator[str]:
    """Yields a plain text in pieces of whole lines, without the blank lines at its end."""
    with opened_text(file) as stream:
        blank = ""
        while piece := stream.read(_TURN_CHARACTERS) + stream.readline(_LONGEST_LINE):
            text = blank[-_TURN_CHARACTERS:] + piece
            end = len(text.rstrip())
            end = (text.find("\n", end) + 1 or len(text)) if end else 0
            blank = text[end:]
            if end:
                yield text[:end]


def _records(file: Path, kind: str) -> Iterator[Document]:
    for place, record in READERS[kind](file):
        try:
            document = _as_document(record)
        except InputError as error:
            raise InputError(f"{place} of {file} {error}") from None
        require_unicode(json.dumps(document, ensure_ascii=False, default=str), f"{place} of {file}")
        if document.strip() if isinstance(document, str) else document.messages:
            yield document


def _parsed(value: object) -> object:
    """Returns the list that a table's cell holds as JSON, or else the value itself."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and _OBJECTS_IN_ARRAY.match(value):
            return json.loads(value)
    return value


def _as_chat(messages: list[Any], fields: dict[str, Any]) -> Chat:
    turns, tools = [*map(_as_message, messages)], _parsed(fields.get("tools")) or None
    if not (tools is None or (isinstance(tools, list) and all(type(x) is dict for x in tools))):
        raise InputError("has tools that are not a list of objects")
    system = fields.get("system")
    if system and isinstance(system, str) and turns and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return Chat(turns, tools)


def _as_document(record: object) -> Document:
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        return _as_chat(record, {})
    if not isinstance(record, dict):
        raise InputError("is neither text nor a list of messages")
    fields = _lower_keys(record)
    has_chat = any(fields.get(name) for name in _CHAT_FIELDS)
    if not has_chat and (line := _query_line(fields)):
        return line
    for name in _WHOLE_FIELDS:
        value = _parsed(fields.get(name)) if name in _CHAT_FIELDS else fields.get(name)
        if isinstance(value, str | list):
            return value if isinstance(value, str) else _as_chat(value, fields)
    for names in _PAIRED_FIELDS:
        first, second = map(fields.get, names)
        asked, answered = _parsed(first), _parsed(second)
        if isinstance(asked, list) and isinstance(answered, list):
            return _as_chat(asked + answered, fields)
        if isinstance(first, str) and isinstance(second, str):
            if names[1] == "completion":  # Such a prompt has its own formatting already.
                return first + second
            request = f"{first}\n\n{fields.get('input') or ''}".strip()
            turns = [{"role": "user", "content": request}, {"role": "assistant", "content": second}]
            return _as_chat(turns, fields)
    if any(name in fields and fields[name] is None for name in _WHOLE_FIELDS):
        return ""
    raise InputError(
        f"has the fields {', '.join(map(repr, record)) or 'none'}; it needs text, messages, "
        "prompt and completion, instruction and output, or query and passage"
    )


def _query_line(fields: dict[str, Any]) -> str:
    """Returns a query and its passages with tabs between, as a reranker's text has them."""
    query = next((fields[x] for x in _QUERY_FIELDS if isinstance(fields.get(x), str)), None)
    values = (fields.get(name) for name in _PASSAGE_FIELDS)
    listed = (each for value in values for each in (value if type(value) is list else [value]))
    passages = [each for each in listed if isinstance(each, str)]
    if not (query and passages):
        return ""
    return "\t".join(" ".join(part.split()) for part in (query, *passages)) + "\n"


def _as_message(message: object) -> dict[str, Any]:
    fields = _lower_keys(message) if isinstance(message, dict) else {}
    role, content = fields.pop("from", fields.get("role")), fields.pop("value", None)
    content = fields.get("content", content)
    if not (
        isinstance(role, str) and (isinstance(content, str | list) or fields.get("tool_calls"))
    ):
        raise InputError("has a message without a role and a content")
    return fields | {"role": _ROLES.get(role.lower(), role.lower()), "content": content or ""}


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in record.items()}
