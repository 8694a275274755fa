"""Runs llama.cpp's converter on folders: convert_without_tokenizers.py SOURCE FOLDER ...

Each gets FOLDER.gguf, with no vocabulary, or else FOLDER.error. With --mmproj last, that file is
its projector. This is a process of its own, since the converter has its own gguf package.
"""

import json
import runpy
import sys
import traceback
from pathlib import Path

source, *folders = sys.argv[1:]
options = [folders.pop()] if folders[-1] == "--mmproj" else []
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion.base import ModelBase, TextModel  # noqa: E402

prepare_metadata, load_hparams = TextModel.prepare_metadata, ModelBase.load_hparams


def as_published(folder, *args, **kwargs):
    """Keeps the older names in config.json that the converter reads, and transformers renames."""
    stored = json.loads((folder / "config.json").read_text())
    hparams = load_hparams(folder, *args, **kwargs) | stored
    if "E" not in hparams.get("hybrid_override_pattern", "E"):
        # transformers gives a dense Nemotron these, which the converter takes for experts.
        for key in "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group":
            del hparams[key]
    return hparams


def without_vocabulary(model, vocab_only):
    def set_vocab():
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_token_type_count(model.hparams.get("type_vocab_size", 1))

    model.set_vocab = set_vocab
    prepare_metadata(model, vocab_only)


TextModel.prepare_metadata, ModelBase.load_hparams = without_vocabulary, staticmethod(as_published)
for folder in folders:
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", f"{folder}.gguf", *options]
    if (
        not options
        and Path(folder).name.startswith(("qwen3_next", "qwen3_5"))
        and not folder.endswith("head")
    ):
        sys.argv.append("--no-mtp")  # transformers does not save the layers for speculation.
    try:
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
    except (Exception, SystemExit):
        Path(f"{folder}.error").write_text(traceback.format_exc())
