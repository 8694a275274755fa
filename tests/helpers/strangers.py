"""Checkpoints as other programs write them. Each writer returns the weights' values, by name."""

import json
from pathlib import Path

import bitsandbytes as bnb
import gguf
import numpy as np
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, tiny_model

Type = gguf.GGMLQuantizationType


def rewrite(folder, settings, layer, model=None):
    """`layer(weight)` gives a linear layer's stored tensors, and the values that they stand for."""
    (model or tiny_model()).half().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    tensors, values = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.ndim == 2 and ".layers." in name and ".gate." not in name:
            stored, values[name] = layer(tensor.float())
            module = name.removesuffix(".weight")
            tensors |= {f"{module}.{end}": part.contiguous() for end, part in stored.items()}
        else:
            tensors[name], values[name] = tensor.clone(), tensor.float()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)
    return values


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


def edit_tensors(folder, edit):
    """`edit(tensors)` gives those to add or replace. None removes one."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    kept = {name: t.contiguous() for name, t in (tensors | edit(tensors)).items() if t is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def write_bitsandbytes(folder, kind="nf4", nested=False, storage=torch.uint8):
    def four_bits(weight):
        options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
        packed, state = bnb.functional.quantize_4bit(weight, blocksize=64, **options)
        parts = {f"weight.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}
        state.shape = (1, weight.numel())  # its CPU decoder mistakes blocks that cross rows
        values = bnb.functional.dequantize_4bit(packed, state).view_as(weight)
        return {"weight": packed} | parts, values

    def eight_bits(weight):
        codes, largest, _ = bnb.functional.int8_vectorwise_quant(weight.half())
        stored = {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0).byte()}
        return stored, bnb.functional.int8_vectorwise_dequant(codes, largest)

    settings = {"quant_method": "bitsandbytes", "bnb_4bit_compute_dtype": "bfloat16"}
    return rewrite(folder, settings, eight_bits if kind == "int8" else four_bits)


def words(fields, bits):
    """Unsigned fields, packed along each row, by compressed-tensors' code."""
    return pack_to_int32((fields - (1 << bits - 1)).to(torch.int8), bits)


def write_gptq(folder, bits=4, group=32, layout="gptq", shuffled=False, sym=False, model=None):
    def layer(weight):
        rows, cols = weight.shape
        index = torch.arange(cols) // (cols if group == -1 else group)
        index = index[torch.randperm(cols)] if shuffled else index
        groups = int(index.max()) + 1
        scale = ((1 + torch.rand(rows, groups)) * 0.3 / 2**bits).half()
        zero = torch.randint(int(layout == "gptq"), 1 << bits, (rows, groups))
        zero = torch.full_like(zero, 1 << bits - 1) if sym else zero
        codes = (weight / scale[:, index] + zero[:, index]).round().clamp(0, 2**bits - 1).long()
        stored = {
            "qweight": words(codes, bits).T,
            "qzeros": words(zero.T - (layout == "gptq") * 1, bits),
            "scales": scale.T,
            "g_idx": index.int(),
        }
        return stored, (codes - zero[:, index]) * scale[:, index].float()

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": shuffled}
    return rewrite(folder, settings | {"checkpoint_format": layout}, layer, model)


def write_awq(folder):
    def layer(weight):
        rows, cols = weight.shape
        packed, zero_words = (
            torch.randint(-(2**31), 2**31, (n, rows // 8)).int() for n in (cols, cols // 32)
        )
        scale = (torch.rand(cols // 32, rows) / 50).half()
        shuffled = AutoAWQConverter.unpack_awq(packed, zero_words, 4)
        codes, zero = (each & 15 for each in AutoAWQConverter.reverse_awq_order(*shuffled, 4))
        values = (codes - zero.repeat_interleave(32, 0)) * scale.float().repeat_interleave(32, 0)
        return {"qweight": packed, "qzeros": zero_words, "scales": scale}, values.T

    return rewrite(folder, {"quant_method": "awq", "bits": 4, "version": "GEMM"}, layer)


def write_block_fp8(folder, model=None):
    def layer(weight):
        rows, cols = weight.shape
        scale = (1 + torch.rand(-(-rows // 64), -(-cols // 64))) / 500
        spread = torch.kron(scale, torch.ones(64, 64))[:rows, :cols]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scale}, codes.float() * spread

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return rewrite(folder, settings | {"weight_block_size": [64, 64]}, layer, model)


def write_compressed_tensors(folder, scheme):
    """`scheme`: a preset's name, or the weights' arguments."""
    model = tiny_model(hidden_size=128, intermediate_size=256)
    if isinstance(scheme, str):
        scheme = preset_name_to_scheme(scheme, ["Linear"])
    else:
        scheme = QuantizationScheme(targets=["Linear"], weights=scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        weight, outer = layer.weight.data, None
        rows, groups = (*layer.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, groups, -1)
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, outer)
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data = values.view(layer.weight_scale.shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.detach() for name, layer in layers.items()}


def random_blocks(kind, rows, cols):
    """Every bit is random, but for the floats, which are made small."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (rows * cols // block, size), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = blocks[:, 0] % 4 + 119
    elif kind == Type.NVFP4:
        blocks[:, :4] %= 12
    has_two = kind in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)
    places = [size - 2] if kind.name in ("Q6_K", "TQ1_0", "TQ2_0") else [0, 2][: 1 + has_two]
    for at in [] if kind in (Type.MXFP4, Type.NVFP4) else places:
        floats = random.normal(0, 1e-3 if block == 32 else 5e-5, (len(blocks), 1))
        blocks[:, at : at + 2] = floats.astype(np.float16).view(np.uint8)
    if kind == Type.IQ1_M:  # Its float is spread over four bytes, and this one has the exponent.
        blocks[:, -1] &= 0x9F
    return blocks.reshape(rows, -1)


def write_gguf(path, kind, extra=(), **keys):
    """A Qwen2, whose rows GGUF does not reorder. Returns the values by transformers' names."""
    model = tiny_model("qwen2", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    prefix = keys.pop("architecture", "qwen2")
    writer, values = gguf.GGUFWriter(path, prefix), {}
    counts = {"block_count": 1, "context_length": 128, "embedding_length": 256}
    counts |= {"feed_forward_length": 256, "attention.head_count": 4, "attention.head_count_kv": 2}
    for key, count in (counts | keys).items():
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        add.get(type(count), writer.add_string)(f"{prefix}.{key}", count)
    for name, floats in dict(extra).items():
        writer.add_tensor(name, floats)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_array("general.tags", ["first", "second"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1)
    for name, parameter in model.named_parameters():
        own = kind if parameter.ndim == 2 else Type.F32
        floats = parameter.detach().numpy()
        is_float = own in (Type.F32, Type.F16, Type.BF16)
        stored = gguf.quantize(floats, own) if is_float else random_blocks(own, *floats.shape)
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), stored, raw_dtype=own)
        if own != Type.Q8_K:  # The gguf package cannot decode it.
            values[name] = torch.tensor(gguf.dequantize(stored, own))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model, values


def split(whole, stem, most=5, drop=0, **options):
    reader = gguf.GGUFReader(whole)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(f"{stem}.gguf", architecture, split_max_tensors=most, **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors[drop:]:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(Path(stem).parent.glob(f"{Path(stem).name}-*.gguf"))
