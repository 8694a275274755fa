"""llama.cpp's libmtmd runs our projectors, which are those that its converter writes.

`make llama-cpp` runs this. FEWBITS_LLAMA_CPP names the folder of llama.cpp's source.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import torch
from gguf_models import quantized_for_gguf, tensors_in, values_in, write
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from support import relative_error
from vision_models import KINDS, asked, picture, save_trained_vlm

import fewbits as fb
from fewbits.checkpoints.images import load_processor
from fewbits.checkpoints.tokenizers import load_tokenizer
from fewbits.inference.images import prompts_of

SOURCE = Path(os.environ["FEWBITS_LLAMA_CPP"])
MARKER = mtmd.mtmd_default_marker().decode()
# Neither program resizes an image of this size, so the two see the same pixels.
SIZES = {
    "idef": (32, 32),
    "smol": (32, 32),
    "gemma3": (16, 16),
    "gemma4": (80, 56),
    "qwen": (32, 24),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Peer:
    """A pair of files in llama.cpp."""

    def __init__(self, path, context=512):
        path, threads = Path(path), torch.get_num_threads()
        self.model = llama_cpp.Llama(
            str(path), n_ctx=context, n_threads=threads, n_threads_batch=threads, verbose=False
        )
        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.warmup, settings.n_threads = False, False, threads
        projector = os.fsencode(path.with_name(f"mmproj-{path.name}"))
        self.tower = mtmd.mtmd_init_from_file(projector, self.model.model, settings)
        assert self.tower

    def _chunks(self, text, image):
        pixels = (ctypes.c_uint8 * len(data := image.tobytes())).from_buffer_copy(data)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(*image.size, pixels))
        prompt = mtmd.mtmd_input_text(text=text.encode(), add_special=False, parse_special=True)
        prompt.text_len, chunks = len(text.encode()), mtmd.mtmd_input_chunks_init()
        assert mtmd.mtmd_tokenize(self.tower, chunks, ctypes.byref(prompt), bitmaps, 1) == 0
        return chunks

    def vectors(self, image, width):
        chunks, found = self._chunks(MARKER, image), []
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                assert mtmd.mtmd_encode_chunk(self.tower, chunk) == 0
                shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), width
                values = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.tower), shape)
                found.append(torch.tensor(values))
        return torch.cat(found)

    def logits(self, text=None, image=None):
        """Returns those of the last position, after running any prompt."""
        if text:
            end, chunks = llama_cpp.llama_pos(0), self._chunks(text, image)
            arguments = self.tower, self.model.ctx, chunks, 0, 0, 512, True, ctypes.byref(end)
            assert mtmd.mtmd_helper_eval_chunks(*arguments) == 0
            self.model.n_tokens = end.value
        values = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
        return torch.tensor(np.ctypeslib.as_array(values, (self.model.n_vocab(),)))

    def reply(self, text, image, length):
        tokens = [int(self.logits(text, image).argmax())]
        while len(tokens) < length:
            self.model.eval(tokens[-1:])
            tokens.append(int(self.logits().argmax()))
        return self.model.detokenize(tokens).decode()


def image_for(kind):
    return picture(size=SIZES.get(kind) or SIZES[kind[:4]])


def our_vectors(model, inputs):
    (prompt,) = prompts_of(model, inputs)
    levels = np.concatenate([image.rows for image in prompt.images], 1)
    return torch.from_numpy(levels).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("format", [None, "int8:g32", "iq4:g32"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_images_vectors(tmp_path, kind, format):
    save_trained_vlm(source := tmp_path / "source", kind)
    model, image = fb.load_model(source), image_for(kind)
    model = quantized_for_gguf(model, format) if format else model
    peer = Peer(write(model, tmp_path / "m.gguf", load_tokenizer(source)))
    expected = our_vectors(model, asked(load_processor(source), image))
    error = relative_error(peer.vectors(image, expected.shape[1]), expected)
    print(f"{kind} in {format}: {error:.2g}")
    # llama.cpp attends in float16, and rounds the inputs of a quantized layer to 8 bits.
    assert error < (0.03 if format else 0.003)


@pytest.mark.parametrize("kind", [x for x in KINDS if x not in ("idefics3", "smolvlm")])
def test_the_logits_after_an_image(tmp_path, kind):
    """llama.cpp words SmolVLM's tiles with tokens that the tests' tokenizer lacks."""
    save_trained_vlm(source := tmp_path / "source", kind)
    model, processor, image = fb.load_model(source), load_processor(source), image_for(kind)
    if kind == "gemma4":  # llama.cpp takes the first token for the padding, as Gemma 4 has it.
        table = model.model.language_model.embed_tokens_per_layer.weight.detach()
        table[0] = table[model.config.text_config.pad_token_id]
    peer = Peer(write(model, tmp_path / "m.gguf", processor.tokenizer))
    token = {"gemma3": "<start_of_image>", "gemma4": "<|image|>"}.get(kind)
    token = token or "<|vision_start|><|image_pad|><|vision_end|>"
    text = f"<s>Look: {token} It is"
    inputs = processor(text=text, images=[image], add_special_tokens=False, return_tensors="pt")
    marked = text.replace(token, f"\n\n{MARKER}\n\n" if kind == "gemma3" else MARKER)
    with torch.no_grad():
        error = relative_error(peer.logits(marked, image), model(**inputs).logits[0, -1])
    print(f"{kind}: {error:.2g}")
    assert error < 0.01


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with a model of each kind, and its projector by llama.cpp's converter."""
    root = tmp_path_factory.mktemp("converted")
    for kind in KINDS:
        # The converter knows no other pooling for Gemma 4, and writes no key for it.
        save_trained_vlm(
            root / kind, kind, **{"pooling_kernel_size": 3} if kind == "gemma4" else {}
        )
        settings = load_processor(root / kind).image_processor.to_dict()
        settings |= {"pooling_kernel_size": 3, "max_soft_tokens": 280} if kind == "gemma4" else {}
        (root / kind / "preprocessor_config.json").write_text(json.dumps(settings))
    # The converter knows only the published names, from which transformers drops a level on saving.
    stored = load_file(file := root / "gemma3/model.safetensors")
    inner = "vision_tower.vision_model."
    renamed = {re.sub(r"^vision_tower\.(vision_model\.)?", inner, k): x for k, x in stored.items()}
    # It also stores the projection in float16, so the weights are made to fit that.
    save_file({name: x.half().float() for name, x in renamed.items()}, file, {"format": "pt"})
    script = Path(__file__).with_name("convert_without_tokenizers.py")
    subprocess.run(
        [sys.executable, script, SOURCE, *(root / x for x in KINDS), "--mmproj"], check=True
    )
    return root


@pytest.mark.parametrize("kind", KINDS)
def test_the_converters_projector_is_ours_and_is_read(converted, kind):
    model, processor = fb.load_model(converted / kind), load_processor(converted / kind)
    (folder := converted / f"ours-{kind}").mkdir()
    path = write(model, folder / "m.gguf", processor.tokenizer)
    ours, theirs = folder / "mmproj-m.gguf", converted / f"{kind}.gguf"
    own, wanted = tensors_in(ours), tensors_in(theirs)
    assert own.keys() == wanted.keys()
    for name, (_, values) in wanted.items():
        assert own[name][1].equal(values), name
    own, wanted = values_in(ours), values_in(theirs)
    wanted["clip.projector_type"] = (
        wanted.pop("clip.vision.projector_type", None) or wanted["clip.projector_type"]
    )
    keys = [key for key in wanted if key.startswith("clip.") or key == "general.type"]
    assert {key: own.get(key) for key in keys} == {key: wanted[key] for key in keys}

    theirs.replace(ours)
    image = picture(size=(32, 24))  # llama.cpp's limits for Qwen, which then apply, keep this size.
    with torch.no_grad():
        actual = fb.load_model(path)(**asked(load_processor(path), image)).logits
        assert relative_error(actual, model(**asked(processor, image)).logits) < 1e-4


def test_smolvlm_describes_an_image(run):
    name, options = (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        ("--weights", "int8", "--method", "nearest"),
    )
    status, _, err = run(
        "quantize", name, "--to", "gguf", *options, "--max-tokens", 512, "-o", "m.gguf"
    )
    assert status == 0, err
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).ellipse((320, 20, 480, 180), "red")
    text = f"<|im_start|>User:{MARKER}Describe this image.<end_of_utterance>\nAssistant:"
    reply = Peer("m.gguf", 2048).reply(text, image, 30)
    print(reply)
    assert "red" in reply.lower()
