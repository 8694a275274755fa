"""Converts MiniLM and Whisper to int8 for onnxruntime and CTranslate2, and runs them there."""

import logging
import os
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor, nn

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
PROMPT = [50258, 50259, 50359, 50363]  # It asks for an English transcript without timestamps.
END = 50257
WIDTH = 384  # Both models have it.
HEADS, HEAD_SIZE, LAYERS = 6, 64, 4  # These are Whisper's.

GRAPHS = "plain", "fused"
BITS = 8, 7  # Without VNNI, sums of 8-bit products can saturate. `reduce_range` leaves 7 bits.
CROSS, PAST, PRESENT = (
    [f"{kind}_{part}_{layer}" for layer in range(LAYERS) for part in ("key", "value")]
    for kind in ("cross", "past", "present")
)


def configure() -> None:
    """Gives both peers their best process-wide settings. It must precede any other use of them."""
    os.environ.setdefault("CT2_PACKED_GEMM", "1")
    onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    onnxruntime.set_default_logger_severity(3)


def _split_heads(x: Tensor) -> Tensor:
    return x.reshape(1, -1, HEADS, HEAD_SIZE).transpose(1, 2)


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, *past: Tensor) -> Any:
    """Attends with ordinary operators. With a past, it is causal and also returns the new cache."""
    k, v = (x if x.dim() == 4 else _split_heads(x) for x in (k, v))
    if past:
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
    scores = _split_heads(q * HEAD_SIZE**-0.5) @ k.transpose(2, 3)
    if past:
        positions = torch.arange(k.shape[2])
        scores = scores.masked_fill(positions > positions[past[0].shape[2] :, None], -torch.inf)
    output = (scores.softmax(-1) @ v).transpose(1, 2).reshape(1, -1, WIDTH)
    return (output, k, v) if past else output


class _FusedAttention(torch.autograd.Function):
    """Exports as onnxruntime's own attention, which its optimizer does not find in Whisper."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Any:
        return _plain_attention(*inputs)

    @staticmethod
    def symbolic(graph: Any, q: Any, k: Any, v: Any, *past: Any) -> Any:
        attend = partial(graph.op, "com.microsoft::MultiHeadAttention", q, k, v, num_heads_i=HEADS)
        if not past:
            return attend().setType(q.type())
        absent = [graph.op("prim::Constant").setType(torch.OptionalType.ofTensor()) for _ in "123"]
        output, *present = attend(*absent, *past, unidirectional_i=1, outputs=3)
        return output.setType(q.type()), *present


class _WhisperPart(nn.Module):
    """Holds what the three exported parts of Whisper share."""

    def __init__(self, model: Any, graph: str) -> None:
        super().__init__()
        self.encoder, self.decoder, self.head = *model.model.children(), model.proj_out
        self.attend = _FusedAttention.apply if graph == "fused" else _plain_attention

    def attend_to_self(self, layer: Any, x: Tensor, *past: Tensor) -> Any:
        attention, x = layer.self_attn, layer.self_attn_layer_norm(x)
        return self.attend(attention.q_proj(x), attention.k_proj(x), attention.v_proj(x), *past)

    def feed_forward(self, layer: Any, x: Tensor) -> Tensor:
        return x + layer.fc2(nn.functional.gelu(layer.fc1(layer.final_layer_norm(x))))


class _Encoder(_WhisperPart):
    def forward(self, features: Tensor) -> Tensor:
        encoder, gelu = self.encoder, nn.functional.gelu
        x = gelu(encoder.conv2(gelu(encoder.conv1(features)))).transpose(1, 2)
        x = x + encoder.embed_positions.weight[None]
        for layer in encoder.layers:
            x = x + layer.self_attn.out_proj(self.attend_to_self(layer, x))
            x = self.feed_forward(layer, x)
        return encoder.layer_norm(x)


class _Cross(_WhisperPart):
    """Computes the keys and values of the cross-attention, once for all steps."""

    def forward(self, states: Tensor) -> list[Tensor]:
        each = [layer.encoder_attn for layer in self.decoder.layers]
        return [_split_heads(project(states)) for a in each for project in (a.k_proj, a.v_proj)]


class _Step(_WhisperPart):
    """Extends the decoder's cache by some tokens, and returns the logits after the last one."""

    def forward(self, ids: Tensor, positions: Tensor, *caches: Tensor) -> list[Tensor]:
        decoder, cross, past, present = self.decoder, caches[: len(CROSS)], caches[len(CROSS) :], []
        x = decoder.embed_tokens(ids) + decoder.embed_positions.weight[positions]
        for index, layer in enumerate(decoder.layers):
            pair, attention = slice(2 * index, 2 * index + 2), layer.encoder_attn
            attended, *cache = self.attend_to_self(layer, x, *past[pair])
            present += cache
            x = x + layer.self_attn.out_proj(attended)
            query = attention.q_proj(layer.encoder_attn_layer_norm(x))
            x = self.feed_forward(layer, x + attention.out_proj(self.attend(query, *cross[pair])))
        return [self.head(decoder.layer_norm(x[:, -1:])), *present]


def _quantize(model: onnx.ModelProto, folder: Path, name: str) -> None:
    """Quantizes only the matrix products, since the other integer operators gain no speed."""
    logging.disable(logging.WARNING)  # It advises a preprocessing that the fused graphs have had.
    for bits in BITS:
        quantize_dynamic(
            model,
            folder / f"{name}-{bits}.onnx",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=bits == 7,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    logging.disable(logging.NOTSET)


def _optimized(model: onnx.ModelProto, kind: str, heads: int) -> onnx.ModelProto:
    """Fuses operators. The session makes the optimizations that depend on the processor."""
    model = optimize_model(model, kind, heads, WIDTH, opt_level=0).model
    if all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    return model


def _write_onnx_minilm(folder: Path) -> None:
    path = hf_hub_download(MINILM_ONNX, "onnx/model.onnx")
    _quantize(onnx.load(path), folder, "plain")
    _quantize(_optimized(onnx.load(path), "bert", heads=12), folder, "fused")


def _write_onnx_whisper(folder: Path) -> None:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).float()
    path = folder / "float.onnx"
    step = {"ids": torch.tensor([PROMPT]), "positions": torch.arange(len(PROMPT))[None]}
    step |= {name: torch.zeros(1, HEADS, 1500, HEAD_SIZE) for name in CROSS}
    step |= {name: torch.zeros(1, HEADS, 2, HEAD_SIZE) for name in PAST}
    axes = {name: {1: "new"} for name in ("ids", "positions")}
    axes |= {name: {2: "past"} for name in PAST} | {name: {2: "all"} for name in PRESENT}
    parts = {
        "encoder": (_Encoder, {"features": torch.zeros(1, 80, 3000)}, ["states"], None),
        "cross": (_Cross, {"states": torch.zeros(1, 1500, WIDTH)}, CROSS, None),
        "step": (_Step, step, ["logits", *PRESENT], axes),
    }
    for graph in GRAPHS:
        for name, (part, inputs, outputs, dynamic_axes) in parts.items():
            with warnings.catch_warnings(action="ignore"):  # The tracing exporter is deprecated.
                torch.onnx.export(
                    part(model, graph).eval(),
                    tuple(inputs.values()),
                    path,
                    input_names=[*inputs],
                    output_names=outputs,
                    dynamic_axes=dynamic_axes,
                    opset_version=17,
                    dynamo=False,
                )
            exported = onnx.load(path)
            if graph == "fused":
                exported = _optimized(exported, "bart", HEADS)
            _quantize(exported, folder, f"{name}-{graph}")
    path.unlink()


def _write_ctranslate2(name: str, folder: Path) -> None:
    converter = ctranslate2.converters.TransformersConverter(name)
    converter.convert(str(folder), quantization="int8", force=True)


def _converted(folder: Path, write: Callable[[Path], None]) -> Path:
    """Returns `folder`, which `write` first fills unless an earlier run has finished doing so."""
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False  # One pool's spinning threads would slow another's.
    return onnxruntime.InferenceSession(path, options)


def _ctranslate2(kind: Any, name: str, folder: Path) -> Any:
    path = _converted(folder / "ctranslate2", partial(_write_ctranslate2, name))
    return kind(str(path), compute_type="int8", intra_threads=torch.get_num_threads())


def _view(x: Tensor) -> ctranslate2.StorageView:
    return ctranslate2.StorageView.from_array(x.numpy())


class OnnxMiniLM:
    def __init__(self, folder: Path, graph: str, bits: int) -> None:
        folder = _converted(folder / "onnxruntime", _write_onnx_minilm)
        self._session = _session(folder / f"{graph}-{bits}.onnx")

    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        arrays = {name: x.numpy() for name, x in inputs.items()}
        return torch.from_numpy(self._session.run(None, arrays)[0])


class CTranslate2MiniLM:
    def __init__(self, folder: Path) -> None:
        self._model = _ctranslate2(ctranslate2.Encoder, MINILM, folder)

    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        ids, lengths = inputs["input_ids"].int(), inputs["attention_mask"].sum(1).int()
        output = self._model.forward_batch(_view(ids), _view(lengths))
        return torch.from_numpy(np.asarray(output.last_hidden_state))


class OnnxWhisper:
    def __init__(self, folder: Path, graph: str, bits: int) -> None:
        folder = _converted(folder / "onnxruntime", _write_onnx_whisper)
        self._encoder, self._cross, self._step = (
            _session(folder / f"{part}-{graph}-{bits}.onnx")
            for part in ("encoder", "cross", "step")
        )

    def encode(self, features: Tensor) -> Tensor:
        return torch.from_numpy(self._encoder.run(None, {"features": features.numpy()})[0])

    def _decoder(self, features: Tensor) -> Callable[[Sequence[int]], np.ndarray]:
        """Returns a function that takes the next tokens and returns the logits after them."""
        cross = self._cross.run(None, {"states": self.encode(features).numpy()})
        inputs = dict(zip(CROSS, cross, strict=True))
        inputs |= dict.fromkeys(PAST, np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32))

        def step(ids: Sequence[int]) -> np.ndarray:
            positions = inputs[PAST[0]].shape[2] + np.arange(len(ids))
            inputs.update(ids=np.array([ids]), positions=positions[None])
            logits, *present = self._step.run(None, inputs)
            inputs.update(zip(PAST, present, strict=True))
            return logits[0, 0]

        return step

    def transcribe(self, features: Tensor, steps: int) -> list[int]:
        step, tokens = self._decoder(features), []
        for _ in range(steps):
            logits = step(tokens[-1:] or PROMPT)
            logits[END] = -np.inf
            tokens.append(int(logits.argmax()))
        return tokens

    def logits(self, features: Tensor, forced: list[int]) -> Tensor:
        step = self._decoder(features)
        return torch.from_numpy(np.stack([step(PROMPT), *(step([id]) for id in forced[:-1])]))


class CTranslate2Whisper:
    def __init__(self, folder: Path) -> None:
        self._model = _ctranslate2(ctranslate2.models.Whisper, WHISPER, folder)

    def encode(self, features: Tensor) -> Tensor:
        return torch.from_numpy(np.asarray(self._model.encode(_view(features))))

    def _generate(self, features: Tensor, prompt: list[int], steps: int, **options: Any) -> Any:
        options |= {"beam_size": 1, "suppress_blank": False}
        # It stops after half of `max_length`.
        return self._model.generate(_view(features), [prompt], max_length=2 * steps, **options)[0]

    def transcribe(self, features: Tensor, steps: int) -> list[int]:
        return self._generate(features, PROMPT, steps, suppress_tokens=[END]).sequences_ids[0]

    def logits(self, features: Tensor, forced: list[int]) -> Tensor:
        result = self._generate(
            features, PROMPT + forced, len(forced), suppress_tokens=[], return_logits_vocab=True
        )
        return torch.from_numpy(np.stack([np.ravel(step) for step in result.logits[0]]))
