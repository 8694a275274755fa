"""What a model's tokenizer, processor and generation config need goes along to every output."""

import json

import gguf
import pytest
import transformers
from odd_models import edit_json, save, vision_model
from tiny import byte_tokenizer, other_model, tiny_model

import fewbits as fb

FOLDER_KINDS = "fewbits", "compressed-tensors", "float"
NEEDED = {
    "chat_template.json": json.dumps({"chat_template": "{{ 'the processor' }}"}),
    "preprocessor_config.json": "{}",
    "video_preprocessor_config.json": "{}",
    "tokenizer.model.v3": "pieces",
    "merges.txt": "a b",
    "1_Pooling/config.json": "{}",
}
NEEDLESS = "training_args.bin", "tokenizer.pt", "checkpoint-5/tokenizer.json", "optimizer.json"


def with_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("kind", FOLDER_KINDS)
def test_files_go_along(quantize, run, tmp_path, kind):
    source = save(vision_model(), tmp_path / "source")
    with_files(source, NEEDED | dict.fromkeys(NEEDLESS, "x"))
    quantize("--to", kind, "--weights", "int8", "--method", "nearest", source="source")
    assert run("convert", "out", "--to", "float", "-o", "again")[0] == 0
    for folder in tmp_path / "out", tmp_path / "again":
        for name in *NEEDED, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
            assert (folder / name).read_bytes() == (source / name).read_bytes()
        assert not any((folder / name).exists() for name in NEEDLESS)


@pytest.mark.parametrize("kind", FOLDER_KINDS)
def test_a_speech_model_keeps_its_tokenizer(run, tmp_path, kind):
    source = save(other_model("WhisperForConditionalGeneration")[0], tmp_path / "source")
    transformers.WhisperFeatureExtractor(feature_size=8).save_pretrained(source)
    assert run("quantize", "source", "--to", kind, "-o", "out")[0] == 0
    processor = transformers.WhisperProcessor.from_pretrained("out")
    assert (processor.feature_extractor.feature_size, len(processor.tokenizer) >= 258) == (8, True)


def test_a_given_tokenizer_replaces_all_files_of_the_old_one(tmp_path):
    with_files(save(tiny_model(), tmp_path / "source"), NEEDED)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "new"
    model = fb.quantize_model(fb.load_model(tmp_path / "source"))
    fb.save_model(model, tmp_path / "out", tokenizer=tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "new"
    assert not (tmp_path / "out/merges.txt").exists()
    assert (tmp_path / "out/preprocessor_config.json").exists()


@pytest.mark.parametrize("kind", FOLDER_KINDS)
def test_settings_that_transformers_will_not_save_are_saved(quantize, tmp_path, kind):
    edit_json(save(tiny_model(), tmp_path / "source") / "generation_config.json", temperature=0.6)
    quantize("--to", kind, "--method", "nearest", source="source")
    assert fb.load_model("out").generation_config.temperature == 0.6


def test_gguf_holds_what_it_can_and_names_the_rest(run, tmp_path):
    source = with_files(save(tiny_model(), tmp_path / "source"), {"processor_config.json": "{}"})
    with_files(source, {"additional_chat_templates/tool_use.jinja": "tools"})
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    settings = {"eos_token_id": [257, 5, 6, 7], "no_repeat_ngram_size": 3}
    edit_json(source / "generation_config.json", **sampling, **settings)
    status, _, err = run("convert", "source", "--to", "gguf", "-o", "out")
    assert status == 0
    assert "no place for processor_config.json, no_repeat_ngram_size, the end token 5" in err
    assert gguf.GGUFReader("out").fields["general.sampling.temp"].contents() == pytest.approx(0.6)
    assert run("convert", "out", "--to", "float", "-o", "back")[0] == 0
    back = transformers.GenerationConfig.from_pretrained("back")
    assert {name: getattr(back, name) for name in sampling} == sampling
    assert back.eos_token_id == [257, 6, 7]
    templates = transformers.AutoTokenizer.from_pretrained("back").chat_template
    assert templates == {"default": byte_tokenizer().chat_template, "tool_use": "tools"}
