"""vLLM's own code matches the layers of our exports and picks their schemes. This needs no GPU.

vLLM is not installed. FEWBITS_PEER_SOURCES names the folder that holds its unpacked wheel, and
whatever its matching code imports from the rest of vLLM is replaced by a mock.
"""

import ast
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from expert_models import MODELS, expert_model
from odd_models import save, vision_model
from safetensors.torch import load_file
from tiny import tiny_model

import fewbits as fb
from fewbits.checkpoints.assembly import take_apart
from fewbits.checkpoints.foreign import compressed_tensors_writer as writer
from fewbits.checkpoints.foreign import vllm as rules

ROOT = Path(os.environ["FEWBITS_PEER_SOURCES"], "vllm/vllm/model_executor")
QUANTIZATION = ROOT / "layers/quantization"
# The class that vLLM builds for each layer of a Llama.
LAYERS = {
    "self_attn.qkv_proj": "QKVParallelLinear",
    "self_attn.o_proj": "RowParallelLinear",
    "mlp.gate_up_proj": "MergedColumnParallelLinear",
    "mlp.down_proj": "RowParallelLinear",
}


def assigned(path, name):
    """The literal values that a file gives to this name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == name:
            try:
                yield ast.literal_eval(node.value)
            except ValueError:
                continue


class Method:
    """Stands for the base class of vLLM's methods for experts."""

    def __init__(self, moe):
        self.moe = moe


def execute(scope, path, only=None):
    """Runs a file, or `only` some of its definitions, with mocks for its imports from vLLM."""

    class WithoutImports(ast.NodeTransformer):
        def visit_ImportFrom(self, node):
            if not node.level and not node.module.startswith("vllm"):
                return node
            for alias in node.names:
                stub = scope.setdefault(name := alias.asname or alias.name, MagicMock(name=name))
                if isinstance(stub, MagicMock) and name.startswith("CompressedTensorsW"):
                    stub.get_min_capability.return_value = 80
                    stub.return_value = MagicMock(kind=name, get_min_capability=lambda: 80)
            return ast.Pass()

        def visit_Import(self, node):
            if not (alias := node.names[0]).name.startswith("vllm"):
                return node
            scope.setdefault(alias.asname, MagicMock())
            return ast.Pass()

    body = WithoutImports().visit(ast.parse(path.read_text())).body
    is_import = ast.Import | ast.ImportFrom
    body = [n for n in body if isinstance(n, is_import) or not only or only(vars(n).get("name"))]
    tree = ast.Module([*ast.parse("from __future__ import annotations").body, *body], [])
    exec(compile(ast.fix_missing_locations(tree), path.name, "exec"), scope)


@pytest.fixture(scope="module")
def peer():
    """The names that vLLM's own code defines, as on an H100."""
    platform = MagicMock(**{f"is_{kind}.return_value": False for kind in ("xpu", "rocm", "cpu")})
    platform.get_device_capability().to_int.return_value = 90
    scope = {"__name__": __name__, "current_platform": platform, "FusedMoEMethodBase": Method}
    scope |= {"QuantizationConfig": object, "get_tensor_model_parallel_world_size": lambda: 1}
    folder = QUANTIZATION / "compressed_tensors"
    for path, start in (
        (folder / "schemes/compressed_tensors_wNa16.py", "WNA16_"),
        (QUANTIZATION / "utils/mxfp8_utils.py", "MXFP8_"),
    ):
        for node in ast.parse(path.read_text()).body:
            if ast.unparse(node).startswith(start):
                exec(ast.unparse(node), {"torch": torch, "scalar_types": MagicMock()}, scope)
    execute(scope, QUANTIZATION / "utils/config_utils.py")
    execute(scope, folder / "utils.py")
    others = "CompressedTensorsLinearMethod", "CompressedTensorsKVCacheMethod"
    execute(scope, folder / "compressed_tensors.py", lambda name: name not in others)
    for path, name in (
        (ROOT / "models/utils.py", "WeightsMapper"),
        (QUANTIZATION / "utils/marlin_utils.py", "check_moe_marlin_supports_config"),
        (QUANTIZATION / "utils/fp8_utils.py", "validate_fp8_block_shape_moe"),
    ):
        execute(scope, path, lambda defined, name=name: defined == name)
    for end in "", "_wna16", "_w8a8_fp8", "_w8a8_int8", "_w8a8_mxfp8", "_w4a4_nvfp4", "_w4a4_mxfp4":
        execute(scope, folder / f"compressed_tensors_moe/compressed_tensors_moe{end}.py")
    for name in [name for name in scope if re.fullmatch(r"select_\w+_moe_backend", name)]:
        scope[name] = MagicMock(return_value=(MagicMock(), MagicMock()))

    def select_wna16(config, quant_config, **_):
        fits = scope["check_moe_marlin_supports_config"](
            config, quant_config.group_size or -1, True
        )
        return getattr(scope["WNA16MoEBackend"], "MARLIN" if fits else "TRITON"), None

    scope["select_wna16_moe_backend"] = select_wna16
    tree = ast.parse((ROOT / "layers/fused_moe/routed_experts.py").read_text())
    (mapping,) = (n for n in ast.walk(tree) if vars(n).get("name") == "build_expert_params_mapping")
    scope["EplbState"] = SimpleNamespace(
        build_initial_global_physical_to_logical_map=lambda count, _: range(count)
    )
    exec(ast.unparse(mapping), scope)
    return SimpleNamespace(**scope)


@pytest.fixture
def theirs(peer):
    return peer.CompressedTensorsConfig


def schemes(theirs, folder, prefix="model"):
    """Of the first block and the head, once each is known to agree with the stored tensors."""
    config = theirs.from_config(
        json.loads((folder / "config.json").read_text())["quantization_config"]
    )
    fused = config.packed_modules_mapping = next(
        assigned(ROOT / "models/llama.py", "packed_modules_mapping")
    )
    stored, found = load_file(folder / "model.safetensors"), {}
    head = prefix.removesuffix("model") + "lm_head"
    layers = {f"{prefix}.layers.0.{name}": kind for name, kind in LAYERS.items()}
    for name, kind in (layers | {head: "ParallelLMHead"}).items():
        scheme = config.get_scheme(type(kind, (), {})(), name)
        parent, _, last = name.rpartition(".")
        members = [f"{parent}.{each}".lstrip(".") for each in fused.get(last, [last])]
        assert {f"{member}.weight_scale" in stored for member in members} == {scheme is not None}
        scales = (stored.get(f"{member}.weight_global_scale") for member in members)
        assert len({float(scale) for scale in scales if scale is not None}) <= 1
        found[last] = scheme and scheme.kind.removeprefix("CompressedTensors")
    return found


@pytest.fixture
def export(run, tmp_path):
    def export(model, *options):
        save(model, tmp_path / "source")
        quick = "--method", "nearest", "--max-tokens", 64, "--to", "compressed-tensors"
        status, _, err = run("quantize", "source", "-o", "out", *quick, *options)
        assert status == 0, err
        return tmp_path / "out", err

    return export


def wide_model():
    return tiny_model("qwen2", hidden_size=256, intermediate_size=256, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("options", "scheme"),
    [
        ("", "WNA16"), ("--weights int3:g64", "WNA16"), ("--weights int4:g128:asym", "WNA16"),
        ("--weights int8:tensor", "WNA16"), ("--weights int8:channel", "WNA16"),
        ("--weights int8:channel --compute int8:token", "W8A8Int8"),
        ("--weights int8:tensor --compute int8:token", "W8A8Int8"),
        ("--weights fp8", "W8A16Fp8"), ("--weights fp8:tensor", "W8A16Fp8"),
        ("--weights fp8 --compute fp8:token", "W8A8Fp8"),
        ("--weights fp8:128x128 --compute fp8:g128", "W8A8Fp8"),
        ("--weights nvfp4", "W4A4Fp4"), ("--weights mxfp4", "W4A4Mxfp4"),
        ("--weights mxfp8", "W8A8Mxfp8"), ("--bits 13", "WNA16"),
    ],
)  # fmt: skip
def test_vllm_finds_the_scheme(theirs, export, options, scheme):
    folder, err = export(wide_model(), *options.split())
    found = schemes(theirs, folder)
    assert found.pop("lm_head") is None
    assert {*found.values()} == {scheme}
    assert "no kernel" not in err


@pytest.mark.parametrize("format", ["fp8:g32", "fp8:g128"])
def test_we_warn_where_vllm_finds_none(theirs, export, format):
    folder, err = export(wide_model(), "--weights", format)
    assert "no kernel" in err
    with pytest.raises((NotImplementedError, AttributeError)):  # as it falls through its schemes
        schemes(theirs, folder)


def test_overrides_reach_their_layers_and_the_head(theirs, export, tmp_path):
    overrides = {"lm_head": "int8", "*.down_proj": "fp8", "*.o_proj": None}
    fb.Recipe(embeddings=None, compute=None, overrides=overrides).save(tmp_path / "r.toml")
    found = schemes(theirs, export(wide_model(), "--recipe", "r.toml")[0])
    assert [*found.values()] == ["WNA16", None, "WNA16", "W8A16Fp8", "WNA16"]


def test_the_language_model_of_a_vision_model_is_found(theirs, export):
    found = schemes(theirs, export(vision_model())[0], "language_model.model")
    assert [*found.values()] == ["WNA16"] * 4 + [None]


def test_our_groups_are_marlins():
    (sizes,) = assigned(QUANTIZATION / "utils/marlin_utils.py", "MARLIN_SUPPORTED_GROUP_SIZES")
    assert [
        size for size in range(2, 257) if rules.has_kernel(fb.Format(f"int4:g{size}"))
    ] == sizes[1:]


def test_we_know_every_family_that_vllm_joins():
    """Of the architectures that transformers has under the same name."""
    checked = set()
    for path in (ROOT / "models").glob("*.py"):
        twin = Path(transformers.__file__).parent / f"models/{path.stem}/modeling_{path.stem}.py"
        linear = (
            re.findall(r"self\.(\w+) = \(?\s*nn\.Linear", twin.read_text()) if twin.exists() else []
        )
        for mapping in assigned(path, "packed_modules_mapping") if linear else ():
            for members in mapping.values():
                checked.add(known := tuple(member for member in members if member in linear))
                assert len({*map(rules.fused_family, known)}) <= 1, (path.name, members)
    assert ("q_proj", "k_proj", "v_proj") in checked


# For each model, the files that hold vLLM's class of the same name and the classes that it extends.
SOURCES = {
    "mixtral": ["mixtral"],
    "minimax_m2": ["minimax_m2"],
    "qwen3_moe": ["qwen3_moe"],
    "qwen3_next": ["qwen3_next"],
    "deepseek_v3": ["deepseek_v2"],
    "granitemoe": ["granitemoe"],
    "granitemoehybrid": ["granitemoehybrid"],
    "gemma4_text": ["gemma4"],
    "qwen3_vl_moe": ["qwen3_vl_moe", "qwen3_vl"],
    "qwen3_5_moe": ["../../models/qwen3_5/nvidia/model", "qwen3_vl"],
    "qwen2_5_vl": ["qwen2_5_vl"],
    "gemma3": ["gemma3_mm"],
    "llava": ["llava"],
}


class ModelCode:
    """What vLLM's code for one model says about names."""

    def __init__(self, peer, kind, class_name):
        self._peer, self.text = peer, (ROOT / f"models/{SOURCES[kind][0]}.py").read_text()
        trees = (ast.parse((ROOT / f"models/{name}.py").read_text()) for name in SOURCES[kind])
        self._classes = {n.name: n for t in trees for n in t.body if isinstance(n, ast.ClassDef)}
        mapper = self._attribute(class_name, "hf_to_vllm_mapper") or peer.WeightsMapper()
        self.mapper = mapper.get_rename_mapper()
        # Constructors add more entries, for the layers that a config calls for.
        added = re.findall(r'packed_modules_mapping\["(\w+)"\] = (\[[^]]*\])', self.text)
        self.fused = self._attribute(class_name, "packed_modules_mapping")
        self.fused |= {name: ast.literal_eval(members) for name, members in added}
        names = re.search(r"ckpt_names=(\(.*\))", self.text)
        self.projections = eval(names[1]) if names else ("gate_proj", "down_proj", "up_proj")

    def _attribute(self, class_name, attribute):
        if (definition := self._classes.get(class_name)) is None:
            return None
        for node in definition.body:
            if re.match(rf"{attribute}\b", ast.unparse(node)):
                others = {
                    name: SimpleNamespace(**{attribute: self._attribute(name, attribute)})
                    for name in re.findall(rf"(\w+)\.{attribute}", ast.unparse(node.value))
                }
                return eval(ast.unparse(node.value), vars(self._peer) | others)
        inherited = (self._attribute(ast.unparse(base), attribute) for base in definition.bases)
        return next(filter(None, inherited), None)

    def prefix(self, module):
        """Returns the name under which vLLM asks for the scheme of a stored module."""
        parent, _, last = self.mapper.map_name(f"{module}.")[:-1].rpartition(".")
        joined = next((name for name, members in self.fused.items() if last in members), last)
        name = f"{parent}.{joined}".lstrip(".")
        for held, asked in re.findall(r'self\.(\w+) = \w+\([^()]*?"\{prefix\}\.(\w+)"', self.text):
            name = name.replace(f".{held}.", f".{asked}.")
        return name


def experts_method(peer, config, code, prefix, count, hidden, inner):
    """Returns vLLM's method for a module of experts, and the layer with the tensors it expects."""
    layer = type("RoutedExperts", (torch.nn.Module,), {})()
    layer.ckpt_gate_proj_name, layer.ckpt_down_proj_name, layer.ckpt_up_proj_name = code.projections
    layer.moe_config = MagicMock(is_act_and_mul=True, has_bias=False, hidden_dim=hidden)
    layer.moe_config.w13_num_shards = 2
    layer.moe_config.intermediate_size_per_partition_unpadded = inner
    method = peer.CompressedTensorsMoEMethod.get_moe_method(config, layer, prefix)
    if not isinstance(method, Method):
        return None, layer
    method.create_weights(layer, count, hidden, inner, torch.bfloat16)
    return type(method).__name__.removeprefix("CompressedTensors").removesuffix("MoEMethod"), layer


def assert_fills(peer, code, layer, count, stored):
    """Asserts that the stored tensors are exactly those of vLLM's layer, in its shapes."""
    mapping, filled = peer.build_expert_params_mapping(*code.projections, count, 0, ""), {}
    for key, tensor in stored.items():
        ((start, old),) = ((start, old) for start, old, *_ in mapping if old in key)
        name = key.replace(old, start).rpartition("experts.")[2]
        wanted = layer.get_parameter(name)
        if name.endswith("_shape"):
            tensor = tensor[:1] if name.startswith("w13") else tensor
        elif tensor.ndim == 2:
            assert tensor.shape[1] == wanted.shape[2], key
            assert tensor.dtype == wanted.dtype or min(tensor.itemsize, wanted.itemsize) > 1, key
        filled[name] = filled.get(name, 0) + tensor.numel()
    # The global scales of NVFP4's inputs go unused where those stay floats.
    assert filled == {n: p.numel() for n, p in layer.named_parameters() if "input_" not in n}


def whole_model(peer, folder, kind):
    """Returns the methods of the experts, once every layer's scheme agrees with what is stored."""
    settings = json.loads((folder / "config.json").read_text())
    code, stored = ModelCode(peer, kind, settings["architectures"][0]), {}
    config = peer.CompressedTensorsConfig.from_config(settings["quantization_config"])
    config.apply_vllm_mapper(code.mapper)
    config.packed_modules_mapping = code.fused
    for key, tensor in load_file(folder / "model.safetensors").items():
        module = re.sub(r"(\.experts)\..*|\.\w+$", lambda match: match[1] or "", key)
        stored.setdefault(module, {})[key] = tensor
    methods, model = [], fb.load_model(folder, compute="none")
    stacks = (p.shape for name, p in model.named_parameters() if name.endswith("experts.down_proj"))
    shape = next(stacks, None)
    for module, tensors in stored.items():
        is_packed = any(key.endswith(".weight_scale") for key in tensors)
        if module.endswith(".experts"):
            method, layer = experts_method(peer, config, code, code.prefix(module), *shape)
            methods.append(method)
            assert bool(method) == is_packed, module
            if method:
                assert_fills(peer, code, layer, shape[0], tensors)
        elif any(tensor.ndim == 2 for tensor in tensors.values()) and "embed" not in module:
            layer = type("ParallelLMHead" if "lm_head" in module else "ReplicatedLinear", (), {})()
            assert bool(config.get_scheme(layer, code.prefix(module))) == is_packed, module
            assert not (is_packed and re.search(r"router|gate$|vis|projector", module)), module
    return methods


@pytest.mark.parametrize("kind", SOURCES)
def test_every_layer_is_found_under_vllms_names(peer, export, kind):
    methods = whole_model(peer, export(expert_model(kind))[0], kind)
    assert {*methods} == ({"WNA16"} if kind in MODELS else set())


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ("--weights int4:g128:asym", "WNA16"), ("--weights int3:g64", "WNA16"),
        ("--weights int8:channel", "WNA16"), ("--weights int8:tensor", "WNA16"),
        ("--weights int8:channel --compute int8:token", "W8A8Int8"),
        ("--weights fp8 --compute fp8:token", "W8A8Fp8"),
        ("--weights fp8:tensor --compute fp8:token", "W8A8Fp8"),
        ("--weights fp8:128x128 --compute fp8:g128", "W8A8Fp8"),
        ("--weights nvfp4", "W4A4Nvfp4"), ("--weights mxfp4", "W4A4Mxfp4"),
        ("--weights mxfp8", "W8A8Mxfp8"), ("--bits 7", "WNA16"),
    ],
)  # fmt: skip
def test_vllm_finds_the_method_for_experts(peer, export, options, method):
    model = expert_model("mixtral", hidden_size=256, intermediate_size=128)
    assert whole_model(peer, export(model, *options.split())[0], "mixtral") == [method] * 2


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_vl_moe"])
def test_each_block_of_experts_has_its_own_scheme(peer, export, tmp_path, kind):
    overrides = {"*.0.mlp.experts": None, "*.1.mlp.experts": "mxfp4"}
    fb.Recipe("int4:g32", None, None, overrides=overrides).save(tmp_path / "r.toml")
    folder, _ = export(expert_model(kind), "--recipe", "r.toml")
    assert whole_model(peer, folder, kind) == [None, "W4A4Mxfp4"]


@pytest.mark.parametrize(
    ("options", "sizes", "complaint"),
    [
        ("--weights fp8", (128, 128), "only format: pack-quantized"),
        ("--weights int8:channel", (64, 128), "^$"),  # a bare assertion
        ("--weights fp8:128x128 --compute fp8:g128", (128, 192), "not divisible"),
    ],
)
def test_vllm_refuses_the_experts_that_we_refuse(peer, run, options, sizes, complaint):
    hidden, inner = sizes
    save(expert_model("mixtral", hidden_size=hidden, intermediate_size=inner), Path("source"))
    err = run("quantize", "source", "-o", "out", "--to", "compressed-tensors", *options.split())[2]
    assert "vLLM cannot run" in err
    _, weights, *rest = options.split()
    fields = take_apart(fb.quantize(torch.ones(256, 256), weights))
    scheme = writer.write(fields, fb.Format(rest[1]) if rest else None)[1]
    config = peer.CompressedTensorsConfig.from_config(writer.settings_of({"x": scheme}, [], True))
    config.packed_modules_mapping = {}
    code = ModelCode(peer, "mixtral", "MixtralForCausalLM")
    with pytest.raises((RuntimeError, AssertionError, ValueError), match=complaint):
        experts_method(peer, config, code, "experts", 4, hidden, inner)
