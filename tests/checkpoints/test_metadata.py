"""Metadata of the wrong type is refused with its key and the cause."""

import json
import math

import pytest
import transformers

from fewbits.checkpoints.headers import descriptions_in, require_known_settings
from fewbits.gguf.file import ends, sampling


def description(**changes):
    usual = {"format": "int8", "shape": [1], "parts": [], "dtype": "float32", "transposed": False}
    descriptions_in(
        [{"fewbits.version": "1", "fewbits.tensors": json.dumps({"w": usual | changes})}]
    )


def groups(**scheme):
    require_known_settings({"quant_method": "compressed-tensors", "config_groups": {"a": scheme}})


def temperature(value):
    sampling.restore(transformers.GenerationConfig(), {"general.sampling.temp": value})


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: description(shape=[True]), r"w: Expected `int`, got `bool`.*shape\[0\]"),
        (groups, r"quantization_config\.config_groups: .*missing.*targets"),
        (lambda: groups(targets=[], weights={"num_bits": "4"}), r"`str`.*weights\.num_bits"),
        (lambda: temperature(math.nan), r"general\.sampling\.temp cannot be nan"),
        (
            lambda: ends.ends_in({"tokenizer.ggml.eos_token_id": 1.5}),
            r"eos_token_id cannot be 1\.5",
        ),
    ],
)
def test_the_message_names_the_key_and_the_cause(read, message):
    with pytest.raises(ValueError, match=message):
        read()
