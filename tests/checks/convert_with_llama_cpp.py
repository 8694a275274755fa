"""Runs llama.cpp's converter on folders: convert_with_llama_cpp.py SOURCE FOLDER ...

Each gets FOLDER.gguf. This is a process of its own, since the converter has its own gguf package.
"""

import runpy
import sys

source, *folders = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion.base import ModelBase, TextModel  # noqa: E402

# The converter knows tokenizers by a hash, and so not the tests' own, which splits as GPT-2's.
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
# It also asks for a setting of Pythia's by a name that transformers no longer gives it.
load = ModelBase.load_hparams
ModelBase.load_hparams = staticmethod(
    lambda *args, **kwargs: (
        (found := load(*args, **kwargs))
        | ({"rotary_pct": 0.25} if found.get("model_type") == "gpt_neox" else {})
    )
)
for folder in folders:
    sys.argv = ["convert", folder, "--outtype", "f16", "--outfile", f"{folder}.gguf"]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
