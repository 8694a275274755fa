"""Plain calibration text also teaches the rounding about a chat template's tokens."""

import pytest
import torch
from tiny import byte_tokenizer, save_tiny_model

from fewbits.execution.run_context import RunContext
from fewbits.quantization.chat_windows import with_chat_turns
from fewbits.workflows.corpus import Samples
from fewbits.workflows.source_model import SourceModel

PROSE = "".join(f"Line {index} says {index**3}. " for index in range(400))


def windows_of(text, tokenizer, count, length=256):
    return [*torch.tensor(tokenizer(text).input_ids[: count * length]).view(count, 1, length)]


def test_one_window_in_eight_becomes_chats_of_its_own_text():
    tokenizer = byte_tokenizer()
    given = windows_of(PROSE, tokenizer, 9)
    result = with_chat_turns(given, tokenizer)
    assert [new is old for new, old in zip(result, given, strict=True)] == [0, *[1] * 7, 0]
    for index in 0, 8:
        text = PROSE[256 * index :]
        first = f"<s>{text[:48]}</s><s>{text[48:192]}</s><s>"
        assert result[index].shape == (1, 256)
        assert (
            tokenizer.decode(result[index][0]) == f"{first}<s>{text[192:208]}</s><s>{text[208:248]}"
        )


@pytest.mark.parametrize(
    ("text", "count", "has_template"),
    [(PROSE, 7, True), (PROSE, 8, False), (f"{PROSE[:999]}<s>Why?</s><s>So.{PROSE}", 8, True)],
    ids=["few windows", "no template", "chats already"],
)
def test_other_calibration_is_unchanged(text, count, has_template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    given = windows_of(text, tokenizer, count)
    assert with_chat_turns(given, tokenizer) is given


def test_a_template_that_refuses_a_plain_chat_gives_a_warning():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('a system turn must come first') }}"
    given = windows_of(PROSE, tokenizer, 8)
    with pytest.warns(UserWarning, match="no chat turns, because .* a system turn must come first"):
        assert with_chat_turns(given, tokenizer) is given


def test_the_commands_rewrite_calibration_but_never_what_they_measure_on(tmp_path):
    save_tiny_model(tmp_path)
    samples = Samples(PROSE, False, PROSE, 32, 256, 256)
    source = SourceModel(str(tmp_path), samples, "gptq", "cpu", False)
    calibration, _ = source.calibration(source.open(), RunContext())
    assert source.decode(calibration.batches[0][0]) == f"<s>{PROSE[:8]}</s><s>{PROSE[8:29]}"
    assert source.decode(source.batches[0][0]) == PROSE[:32]
