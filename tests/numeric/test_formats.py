import pytest
from support import FORMATS

import fewbits as fb


@pytest.mark.parametrize("text", FORMATS)
def test_str_parses_back(text):
    format = fb.Format(text)
    assert fb.Format(str(format)) == fb.Format(text.upper()) == format


@pytest.mark.parametrize(
    ("bare", "full"),
    [
        ("int4", "int4:g32:scale=fp16"),
        (fb.int8, "int8:g32"),
        ("iq4", "iq4:g32"),
        ("nf4", "nf4:g64"),
        ("fp8", "e4m3:channel:scale=fp32"),
        ("fp4", "e2m1:g32"),
        ("bf16", "bfloat16:none"),
        ("int8:token", "int8:channel"),
        ("mxfp4", "e2m1:g32:scale=e8m0"),
    ],
)
def test_usual_scaling(bare, full):
    assert fb.Format(bare) == fb.Format(full)


def test_keywords_equal_the_string():
    assert fb.Format(fb.int4, "g128", asymmetric=True) == fb.Format("int4:g128:asym")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("int9", "unknown dtype"),
        ("", "unknown dtype"),
        ("int4:32", "unknown option '32'"),
        ("int4:g0", "at least one element"),
        ("int4:g-1", "unknown option"),
        ("int4:g32:g64", "clashes"),
        ("nf4:asym", "zero point"),
        ("int4:none:asym", "need a granularity"),
        ("int4:scale=int16", "scales are"),
        ("fp32:g32", "cannot be scaled"),
        ("mxfp4:g64", "takes no options"),
        ("int4:tensor:dq", "more than one scale"),
    ],
)
def test_wrong_formats_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        fb.Format(text)
