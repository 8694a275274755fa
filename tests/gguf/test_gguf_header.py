"""Our reader and writer of GGUF's header, against those of the gguf package."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType

from fewbits.gguf.file.header import Header, entries_for, header_bytes
from fewbits.gguf.file.reader import GgufFile

NUMBERS = [x for x in GGUFValueType if x not in (GGUFValueType.STRING, GGUFValueType.ARRAY)]


@pytest.fixture
def path(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "t.gguf", "llama")
    writer.add_custom_alignment(64)
    for kind in NUMBERS:
        items = [0, 1, 100 if kind.name.startswith("U") else -100]
        writer.add_key_value(f"one.{kind.name}", items[-1], kind)
        writer.add_key_value(f"many.{kind.name}", items, GGUFValueType.ARRAY, kind)
    writer.add_array("words", ["a", "bé", ""])
    writer.add_token_list(["first", "second"])
    writer.add_array("bytes", b"\0\xff")
    values = np.arange(2 * 3 * 32, dtype=np.float32).reshape(2, 3, 32)
    writer.add_tensor("w1", values.astype(np.float16))
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("w2", gguf.quantize(values, kind), raw_dtype=kind)
    writer.add_tensor("w3", values[0, 0, :5])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "t.gguf"


def test_we_read_what_the_package_reads(path):
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    assert ours.values == {k: x.contents() for k, x in theirs.fields.items() if "GGUF." not in k}
    assert ours.kinds == {tensor.name: tensor.tensor_type for tensor in theirs.tensors}
    for tensor in theirs.tensors:
        np.testing.assert_array_equal(ours.fetch(tensor.name), tensor.data, strict=True)


def test_a_vocabulary_is_parsed_again_only_if_the_header_has_changed(path):
    def tokens():
        return GgufFile(path).values["tokenizer.ggml.tokens"]

    assert tokens() is tokens()
    path.write_bytes(whole := path.read_bytes().replace(b"first", b"third"))
    assert tokens() == ["third", "second"]
    path.write_bytes(whole[:-64])
    with pytest.raises(ValueError, match="it ends before w3 does"):
        tokens()


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it reads Linux's page counts")
def test_a_tensors_pages_are_resident_only_while_it_is_used(path):
    def resident():
        mapping = Path("/proc/self/smaps").read_text().split(str(path))[1]
        return int(mapping.split("Rss:")[1].split()[0])

    file = GgufFile(path)
    row = file.fetch("w1")[1, 2]
    assert (row[0], resident() > 0) == (160, True)
    del row
    assert resident() == 0


def test_we_write_what_the_package_writes(path):
    header = Header(whole := path.read_bytes())
    assert header_bytes(header.entries, header.tensors, 64) == whole[: header.size]
    values = {
        "one.UINT32": 100, "one.INT32": np.int32(-100), "one.FLOAT32": -100.0, "one.BOOL": True,
        "many.INT32": [0, 1, -100], "many.FLOAT32": [0.0, 1.0, -100.0], "bytes": b"\0\xff",
        "many.BOOL": [False, True, True], "words": ["a", "bé", ""], "general.architecture": "llama",
    }  # fmt: skip
    assert entries_for(values) == {key: header.entries[key] for key in values}


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (b"one.INT32", b"one.INT16", "the key one.INT16 twice"),
        (b"w2", b"w1", "the tensor w1 twice"),
        (b"alignment" + struct.pack("<II", 4, 64), b"alignment" + struct.pack("<II", 4, 48), "48"),
        (b"words" + struct.pack("<II", 9, 8), b"words" + struct.pack("<II", 9, 9), "of arrays"),
        (b"words" + struct.pack("<I", 9), b"words" + struct.pack("<I", 99), "99 is not"),
        (b"GGUF" + struct.pack("<I", 3), b"GGUF" + struct.pack(">I", 3), "big-endian"),
    ],
)
def test_a_header_that_llama_cpp_refuses(path, before, after, cause):
    path.write_bytes(path.read_bytes().replace(before, after, 1))
    with pytest.raises(ValueError, match=f"cannot read .*{cause}"):
        GgufFile(path)
