"""gguf's reader still has, and still calls, each private method that `CheckedReader` overrides."""

import inspect
from unittest import mock

import gguf
import numpy as np
import pytest

from fewbits.compat.gguf_reader import CheckedReader, value_of

OVERRIDDEN = [name for name, value in vars(CheckedReader).items() if inspect.isfunction(value)]


@pytest.fixture
def path(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "t.gguf", "llama")
    writer.add_array("words", ["a", "bé", ""])
    writer.add_array("numbers", [3, 1, 2])
    writer.add_tensor("w", np.arange(6, dtype=np.float32).reshape(2, 3))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "t.gguf"


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_the_library_calls(name, path):
    ours, theirs = getattr(CheckedReader, name), getattr(gguf.GGUFReader, name)
    assert [*inspect.signature(ours).parameters] == [*inspect.signature(theirs).parameters]
    with mock.patch.object(CheckedReader, name, autospec=True, side_effect=ours) as spy:
        CheckedReader(path)
    assert spy.called


def test_get_field_parts_gives_the_values_that_the_library_does(path):
    ours = {key: value_of(field) for key, field in CheckedReader(path).fields.items()}
    assert ours == {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def test_get_tensor_info_field_has_the_sizes_the_type_and_the_offset(path):
    parts = CheckedReader(path).tensors[0].field.parts
    assert [part.tolist() for part in parts[3:]] == [[3, 2], [gguf.GGMLQuantizationType.F32], [0]]
