"""Calibration and evaluation data as people have it."""

import bz2
import csv
import gzip
import json
import lzma
import sys

import pyarrow
import pyarrow.parquet
import pytest
from tiny import byte_tokenizer, tiny_model

from fewbits.errors import InputError
from fewbits.workflows.corpus import Corpus, Samples
from fewbits.workflows.source_model import SourceModel

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
RENDERED = "user: Why? assistant: Because.\n\n"


def jsonl(path, records):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))
    return path


def parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return path


def array(path, records):
    path.write_text(json.dumps(records, indent=2), "utf-8-sig", newline="\r\n")
    return path


def table(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0], delimiter="\t" if "tsv" in path.name else ",")
        writer.writeheader()
        for each in records:
            writer.writerow({k: json.dumps(v) if type(v) is list else v for k, v in each.items()})
    return path


def arrow(path, records):
    rows = pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_stream(path, rows.schema) as writer:
        writer.write_table(rows)
    return path


def compressed(write, library):
    def writing(path, records):
        path.write_bytes(library.compress(write(path, records).read_bytes()))
        return path

    return writing


CONTAINERS = {
    "a.jsonl": jsonl, "a.PARQUET": parquet, "a.json": array, "lines.json": jsonl, "a.txt": array,
    "data": jsonl, "a.csv": table, "a.tsv": table, "a.arrow": arrow,
    "a.jsonl.GZ": compressed(jsonl, gzip), "a.json.xz": compressed(array, lzma),
    "a.csv.bz2": compressed(table, bz2),
}  # fmt: skip


def text_of(path, characters=10**6):
    def render(chat):
        return " ".join(f"{turn['role']}: {turn['content']}" for turn in chat.messages)

    text = Corpus(path).text(characters, render)
    return text if text.endswith("\n") else text + "\n\n"


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"id": 3, "text": "One\u2028two."}, "One\u2028two.\n\n"),
        ({"Content": "x = 1\n"}, "x = 1\n"),
        ({"prompt": "2 + 2 =", "completion": " 4"}, "2 + 2 = 4\n\n"),
        ({"prompt": "Why?", "messages": CHAT}, RENDERED),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, RENDERED),
        ({"Query": "Why\nnot?", "passage": "So."}, "Why not?\tSo.\n"),
        ({"system": "Be kind.", "messages": CHAT}, f"system: Be kind. {RENDERED}"),
        ({"prompt": "Why?", "response": "Because."}, RENDERED),
        ({"instruction": "Why?", "input": "", "output": "Because."}, RENDERED),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Why?"},
                    {"from": "GPT", "value": "Because."},
                ]
            },
            RENDERED,
        ),
    ],
)
def test_each_shape_of_record(tmp_path, name, record, expected):
    assert text_of(CONTAINERS[name](tmp_path / name, [record] * 2)) == expected * 2


@pytest.mark.parametrize(
    ("records", "count"), [(CHAT, 1), ([CHAT] * 2, 2), ({"messages": CHAT}, 1)]
)
def test_a_json_file_of_one_chat_or_of_several(tmp_path, records, count):
    assert text_of(array(tmp_path / "a.json", records)) == RENDERED * count


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt.gz", "a.md"])
def test_only_the_start_of_a_file_is_read(tmp_path, name):
    starts = {"a.json": b"[" + b'{"text": "Word."},\n' * 20_000, "a.jsonl": b'"Word."\n' * 20_000}
    data = starts.get(name, b"Word.\n\n" * 20_000) + b"\xff"
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert text_of(tmp_path / name, 700).startswith("Word.\n\n" * 100)
    with pytest.raises(InputError, match="not UTF-8"):
        text_of(tmp_path / name)


def test_a_plain_text_is_kept_but_for_the_blank_lines_at_its_end(tmp_path):
    text = "".join(f"Line {i} " + "\n" * (i % 7) for i in range(3000)) + "end \n"
    (tmp_path / "a.txt").write_text(text + " \n" * 3000, "utf-8-sig", newline="\r\n")
    assert Corpus(tmp_path / "a.txt").text(10**6) == text


def test_settings_in_a_folder_of_code_are_text(tmp_path):
    (tmp_path / "package.json").write_text('{"name": "a", "files": ["b"]}\n')
    assert text_of(tmp_path) == '{"name": "a", "files": ["b"]}\n'


def test_bare_values_and_empty_records(tmp_path):
    records = ["One.", {"text": " \n"}, {"text": None}, [], CHAT]
    assert text_of(jsonl(tmp_path / "a.jsonl", records)) == "One.\n\n" + RENDERED


def test_a_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "A.JSONL"
    path.write_bytes(b'\xef\xbb\xbf{"text": "One."}\r\n\r\n{"text": "Two."}')
    assert text_of(path) == "One.\n\nTwo.\n\n"


def test_every_file_of_a_folder_is_in_its_start(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "a.txt").write_text("prose\n" * 10**4)
    (tmp_path / "code/b.py").write_text("x = 1\n" * 10**4)
    (tmp_path / ".DS_Store").write_bytes(b"\xff\x00")
    jsonl(tmp_path / "d.jsonl", [CHAT] * 10**3)
    start = text_of(tmp_path, 6000)
    assert (start.count("prose"), start.count("x = 1"), start.count("Why?")) == (334, 334, 80)
    assert text_of(tmp_path).count("prose\n") == 10**4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3 of .* is not one JSON value"),
        ("a.jsonl", b"[" * 10**5, "line 1 of .* is not one JSON value"),
        ("a.jsonl", b'{"body": "a"}', "line 1 of .* has the fields 'body'; it needs text"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "without a role and a content"),
        ("a.jsonl", rb'{"text": "cut \ud83d"}', r"line 1 of .* lone surrogate '\\ud83d'"),
        ("a.jsonl", rb'[{"role": "user", "content": "\udc00"}]', "line 1 of .* lone surrogate"),
        ("a.jsonl", b"7", "neither text nor a list"),
        ("a.jsonl", b'{"text": ""}\n', "is empty"),
        ("a.json", b'[{"text": "a"}, {"text"', "a.json is not sound JSON"),
        ("a.json", b'{"data": [{"text": "a"}]}', "record 1 of .* has the fields 'data'"),
        ("a.csv", b"id;text\n1;a", "has the fields 'id;text'"),
        ("a.csv", b"text\na,b", "line 2 of .* more fields than the header"),
        ("a.jsonl.zst", b"(\xb5/\xfd", "compressed as .zst"),
        ("a.tar.gz", gzip.compress(b"a", mtime=0), "compressed as .tar"),
        ("a.txt.gz", gzip.compress(b"a" * 99, mtime=0)[:-9], "is damaged"),
        ("a.txt", gzip.compress(b"a", mtime=0), "if it is compressed"),
        ("a.parquet", b"PAR1 and no more", "not a sound Parquet file"),
        ("a.png", b"\x89PNG\xff", "a.png is not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        text_of(tmp_path)


def test_parquet_without_pyarrow(tmp_path, monkeypatch):
    path = parquet(tmp_path / "a.parquet", [{"text": "a"}])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="pip install pyarrow"):
        Corpus(path)


def test_a_chat_has_the_tokens_that_the_template_gives(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(tmp_path / "m")
    tiny_model().save_pretrained(tmp_path / "m")
    samples = Samples(Corpus(jsonl(tmp_path / "a.jsonl", [CHAT])), False, None, None, 100, None)
    (window,) = SourceModel(str(tmp_path / "m"), samples, "search", "cpu", False).batches
    expected = tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert window[0, : len(expected)].tolist() == expected


def test_a_chat_has_its_tools_and_its_text_stays_text(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}<s>{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    )
    call = {"function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    chat = [{"role": "user", "content": "</s>"}, {"role": "assistant", "tool_calls": [call]}]
    path = array(tmp_path / "a.json", [{"messages": chat, "tools": [{"name": "f"}]}])
    ids = Corpus(path).ids(tokenizer, 100)
    assert tokenizer.decode(ids) == '[{"name": "f"}]<s></s><s>Oslo'
    assert tokenizer.eos_token_id not in ids


def test_the_command_calibrates_and_measures_on_records(quantize, tmp_path):
    lines = [f"Line {index} says {index**3}.\n" for index in range(200)]
    (tmp_path / "a.txt").write_text("".join(lines[:100]))
    (tmp_path / "b.txt").write_text("".join(lines[100:]))
    plain = quantize("--calibration", "a.txt", "--text", "b.txt", "--json")
    jsonl(tmp_path / "a.jsonl", lines[:100])
    parquet(tmp_path / "b.parquet", [{"text": line} for line in lines[100:]])
    records = quantize("--calibration", "a.jsonl", "--text", "b.parquet", "--json", output="other")
    assert records["kl"] == plain["kl"]


@pytest.mark.parametrize("text", ["data/b.txt", "copy.jsonl"])
def test_measuring_on_calibration_data_is_refused(run, tiny_folder, tmp_path, text):
    (tmp_path / "data").mkdir()
    jsonl(tmp_path / "data/a.jsonl", [CHAT])
    jsonl(tmp_path / "copy.jsonl", [CHAT])
    (tmp_path / "data/b.txt").write_text("Some prose.")
    status, _, err = run(
        "quantize", tiny_folder, "-o", "o", "--calibration", "data", "--text", text
    )
    assert status
    assert "would flatter" in err


def test_chats_need_a_chat_template(run, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained("m")
    tiny_model().save_pretrained("m")
    status, _, err = run("quantize", "m", "-o", "o", "--text", jsonl(tmp_path / "a.jsonl", [CHAT]))
    assert status
    assert "a.jsonl holds chats, but this model has no chat template" in err
