"""sentence-transformers' files: modules.json, a folder for each module, and two configs."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from fewbits.checkpoints.integrity import read_manifest
from fewbits.checkpoints.sources import PICKLES, Source, local_folder, on_hub
from fewbits.contents.pipeline import (
    MODULES,
    POOLING_MODES,
    CrossEncoder,
    Dense,
    LayerNorm,
    Module,
    Normalize,
    Pipeline,
    Step,
    listed_modules,
    transformer_folder,
)
from fewbits.errors import InputError
from fewbits.utils.schemas import check_keys, checked, read_json, write_json

_MODEL_CONFIG, _TRANSFORMER_CONFIGS = "config_sentence_transformers.json", "sentence_*_config.json"
_WEIGHTS = "model.safetensors"
_PACKAGE = "sentence_transformers.models."  # Every release loads these names.
_ACTIVATIONS = (
    "Identity", "Tanh", "ReLU", "ReLU6", "GELU", "SiLU", "Sigmoid", "Mish", "ELU", "SELU", "CELU",
    "LeakyReLU", "Softplus", "Softsign", "Hardtanh", "Hardswish", "Hardsigmoid",
)  # fmt: skip
_MODEL_SCHEMA = {
    "prompts": dict[str, str | None],
    "default_prompt_name": str | None,
    "truncate_dim": int | None,
}
_TRANSFORMER_SCHEMA = {
    "max_seq_length": int | None,
    "do_lower_case": bool | None,
    "modality_config": dict[str, dict[str, Any]],
    "processing_kwargs": dict[str, dict[str, Any]],
    "tokenizer_args": dict,
    "processor_kwargs": dict,
}
_POOLING_SCHEMA = {"pooling_mode": str | list[str] | None, "include_prompt": bool}
_UNAPPLIED = "tokenizer_name_or_path", "config_args", "config_kwargs"
_HIDDEN_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}


class Files:
    """The files of a source. `modules` is empty if sentence-transformers did not save it."""

    def __init__(self, source: Source) -> None:
        self.root = root = _local_folder(source)
        self.is_listed = (root / MODULES).is_file()
        if not self.is_listed and MODULES in read_manifest(root):
            raise FileNotFoundError(f"{root} has lost its {MODULES}; copy or download it again")
        self.modules = listed_modules(root) if self.is_listed else _numbered_modules(root)
        self.settings = _config(root / _MODEL_CONFIG, _MODEL_SCHEMA) if self.modules else {}

        self.is_cross_encoder = self.settings.get("model_type") == "CrossEncoder"
        self.is_embedder = bool(self.modules) and not self.is_cross_encoder


def _local_folder(source: Source) -> Path:
    """Returns the folder that would hold modules.json."""
    # A model that was built in memory may have any name, so only a loaded one is looked up.
    if not (folder := Path(source)).exists() and (cached := local_folder(source)):
        return _downloaded(str(source), cached)
    whole = folder.absolute()
    is_module = not (folder / MODULES).exists() and transformer_folder(whole.parent) == whole
    return whole.parent if is_module else folder


@cache
def _downloaded(name: str, snapshot: Path) -> Path:
    """Adds a hub model's modules to the snapshot that holds its config, and returns that."""
    model = on_hub(name)
    if model is None or MODULES not in model.files:
        return snapshot
    modules = listed_modules(model.download_all(lambda file: file == MODULES))
    folders = tuple(f"{each.path}/" for each in modules if each.path)

    def is_wanted(file: str) -> bool:
        if file.startswith(folders):
            return not file.endswith(PICKLES)
        configs = _MODEL_CONFIG, _TRANSFORMER_CONFIGS, "config.json", "tokenizer_config.json"
        return any(fnmatchcase(file, pattern) for pattern in configs)

    return model.download_all(is_wanted)


def _numbered_modules(root: Path) -> list[Module]:
    """Lists the modules of a folder that has lost its modules.json, by their usual names."""
    if not (root / "1_Pooling").is_dir():
        return []
    names = sorted(path.name for path in root.glob("[1-9]_*") if path.is_dir())
    found = [Module(_PACKAGE + name[2:], name) for name in names]
    return [Module(_PACKAGE + "Transformer", ""), *found]


def _config(path: Path, schema: dict[str, Any], *, is_required: bool = False) -> dict[str, Any]:
    if not path.is_file():
        if is_required:
            raise FileNotFoundError(f"{MODULES} calls for {path}, which is missing")
        return {}
    config: dict[str, Any] = read_json(path)
    check_keys(config, schema, f"{path}: ")
    return config


def read(source: Source) -> Pipeline | None:
    """Returns a folder's or a hub model's description, or None if it is not an embedder's."""
    files = Files(source)
    return _pooling_pipeline(files, source) if files.is_embedder else None


def read_cross_encoder(source: Source) -> CrossEncoder | None:
    """Returns a folder's or a hub model's description, or None if it is not a cross-encoder's."""
    files = Files(source)
    if not files.is_cross_encoder:
        return None
    kinds = [each.kind for each in files.modules]
    if kinds not in (["Transformer"], ["Transformer", "LogitScore"]):
        return CrossEncoder(_pooling_pipeline(files, source))
    tokens = []
    for module in files.modules[1:]:
        config = _config(path := files.root / module.path / "config.json", {}, is_required=True)
        for key, kind in ("true_token_id", int), ("false_token_id", int | None):
            tokens.append(checked(config.get(key), kind, f"{path}: {key}"))
    fields = _prompts(files) | _transformer_fields(transformer_folder(files.root), pools=False)
    pipeline = replace(CrossEncoder().pipeline, **fields)
    return CrossEncoder(pipeline, tuple(each for each in tokens if each is not None))


def score_activation(source: Source, config: Any) -> str:
    """Returns the class of torch.nn that a reranker's score goes through.

    Each release of sentence-transformers has kept it in another place.
    """
    in_config = getattr(config, "sentence_transformers", None) or {}
    stated = (
        Files(source).settings.get("activation_fn") if source else None,
        checked(in_config, dict, f"{source}: sentence_transformers").get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    path = str(next(filter(None, stated), "torch.nn.Sigmoid"))
    if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise InputError(f"fewbits cannot apply the activation {path:.80} of {source}")
    return name


def _pooling_pipeline(files: Files, source: Source) -> Pipeline:
    modules = [each for each in files.modules if each.kind != "Dropout"]
    for index, module in enumerate(modules):
        allowed = [("Transformer",), ("Pooling",), ("Dense", "LayerNorm", "Normalize")]
        if module.kind not in allowed[min(index, 2)]:
            raise InputError(
                f"fewbits cannot apply the module {module.kind:.80} ({module.path or '.':.80}) of "
                f"{source}; it applies a Transformer, Pooling, and then Dense, LayerNorm and "
                "Normalize"
            )
    if len(modules) < 2:
        raise InputError(f"the {MODULES} of {source} has no Pooling, which fewbits needs")
    transformer, pooling, *later = (files.root / each.path for each in modules)
    steps = [_step(module.kind, path) for module, path in zip(modules[2:], later, strict=True)]
    if not files.is_listed:
        steps.append(Normalize())
    fields = _prompts(files) | _transformer_fields(transformer, pools=True)
    fields |= _pooling_fields(pooling) | {"truncate_dim": files.settings.get("truncate_dim")}
    for key in "truncate_dim", "max_seq_length":
        if fields[key] is not None and fields[key] < 1:
            raise InputError(f"the {key} of {source} cannot be {fields[key]}")
    return Pipeline(steps=tuple(steps), **fields)


def _prompts(files: Files) -> dict[str, Any]:
    prompts = {name: text or "" for name, text in files.settings.get("prompts", {}).items()}
    name = files.settings.get("default_prompt_name")
    if name in ("query", "document"):  # sentence-transformers always has these two.
        prompts.setdefault(name, "")
    if name is not None and name not in prompts:
        raise InputError(f"{files.root / _MODEL_CONFIG} lacks its default prompt {name!r:.40}")
    return {"prompts": prompts, "default_prompt_name": name}


def _transformer_fields(folder: Path, *, pools: bool) -> dict[str, Any]:
    first = folder / "sentence_bert_config.json"
    path = first if first.is_file() else min(folder.glob(_TRANSFORMER_CONFIGS), default=first)
    config = _config(path, _TRANSFORMER_SCHEMA)
    tokenizer = config.get("tokenizer_args", {}) | config.get("processor_kwargs", {})
    processing, modalities = config.get("processing_kwargs", {}), config.get("modality_config", {})
    text = processing.get("text", {}) | processing.get("common", {})
    used = modalities.get("message") or modalities.get("text") or _HIDDEN_STATES
    chat = processing.get("chat_template", {})
    task = config.get("transformer_task", "feature-extraction")
    changes = {
        "transformer_task": pools and task != "feature-extraction",
        "modality_config": pools and any(used.get(k) != x for k, x in _HIDDEN_STATES.items()),
        **{key: config.get(key) for key in _UNAPPLIED},
        **{key: key not in ("model_max_length", "padding_side") for key in tokenizer},
        **{key: key not in ("max_length", "padding") for key in text},
        **{key: key in ("max_length", "truncation", "restore_suffix") for key in chat},
    }
    if setting := next((key for key, is_set in changes.items() if is_set), None):
        raise InputError(f"fewbits cannot apply the setting {setting:.40} of {path}")
    stated = text.get("max_length"), tokenizer.get("model_max_length"), config.get("max_seq_length")
    length = next((each for each in stated if each is not None), None)
    checked(length, int | None, f"the max_length of {path}")
    chat |= {"format": "structured"} if used.get("format") == "structured" else {}
    return {
        "max_seq_length": _own_length(folder) if length is None else length,
        "do_lower_case": bool(config.get("do_lower_case")),
        "chat_template": chat if "message" in modalities else None,
    }


def _own_length(folder: Path) -> int | None:
    """Returns the limit of the tokenizer and the transformer, where newer releases keep it."""
    limits = (
        _config(folder / "tokenizer_config.json", {}).get("model_max_length"),
        _config(folder / "config.json", {}).get("max_position_embeddings"),
    )
    return min((each for each in limits if type(each) is int and 0 < each < 1 << 31), default=None)


def _pooling_fields(folder: Path) -> dict[str, Any]:
    config = _config(path := folder / "config.json", _POOLING_SCHEMA, is_required=True)
    flagged = [mode for mode, flag in POOLING_MODES.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in POOLING_MODES]:
        known = ", ".join(POOLING_MODES)
        raise InputError(f"{path} pools by {unknown[0]!r:.40}; fewbits knows {known}")
    return {"pooling": modes, "include_prompt": config.get("include_prompt", True)}


def _step(kind: str, folder: Path) -> Step:
    schema = {"activation_function": str, "bias": bool, "use_residual": bool}
    config = _config(folder / "config.json", schema, is_required=kind != "Normalize")
    for key in "module_input_name", "module_output_name":
        if config.get(key) not in (None, "sentence_embedding", "scores"):
            raise InputError(f"fewbits cannot apply {folder}, whose {key} is {config[key]!r:.40}")
    if kind == "Normalize":
        return Normalize()
    if kind == "LayerNorm":
        shape = [config.get("dimension")]
        return LayerNorm(*_tensors(folder, {"norm.weight": shape, "norm.bias": shape}))
    activation = config.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise InputError(f"fewbits cannot apply the activation {activation:.80} of {folder}")
    shape = [config.get("out_features"), config.get("in_features")]
    adds, is_square = config.get("use_residual"), shape[0] == shape[1]
    shapes = {
        "linear.weight": shape,
        "linear.bias": shape[:1] if config.get("bias", True) else None,
        "residual.weight": shape if adds and not is_square else None,
    }
    weight, bias, residual = _tensors(folder, shapes)
    if adds and is_square:
        residual = weight.new_ones(len(weight)).diag()
    return Dense(weight, bias, activation.rpartition(".")[2], residual)


def _tensors(folder: Path, shapes: dict[str, Any]) -> Iterator[Any]:
    """Yields a module's tensors in float32, and None for each that has no shape."""
    from safetensors import SafetensorError
    from safetensors.torch import load  # It imports torch.

    _require_weights(folder)
    try:
        stored = load((path := folder / _WEIGHTS).read_bytes())
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    for name, shape in shapes.items():
        if shape != ([*stored[name].shape] if name in stored else None):
            raise InputError(f"the {name} of {path} is not as the config beside it says")
        yield shape and stored[name].float()


def _require_weights(folder: Path) -> None:
    if not (folder / _WEIGHTS).is_file():
        raise FileNotFoundError(
            f"{folder} has no {_WEIGHTS}, and fewbits never opens pickled weights; "
            "save the model again with sentence-transformers"
        )


def copy(source: Source, folder: Path) -> None:
    """Copies a source's files to a folder that holds its transformer at the top."""
    files = Files(source)
    if not files.modules:
        return
    transformer = transformer_folder(files.root)
    for path in *files.root.glob(_MODEL_CONFIG), *transformer.glob(_TRANSFORMER_CONFIGS):
        shutil.copyfile(path, folder / path.name)
    for module in files.modules:
        if (origin := files.root / module.path) in (transformer, files.root):
            continue
        if module.kind in ("Dense", "LayerNorm"):
            _require_weights(origin)
        for path in origin.rglob("*"):
            if path.is_file() and not path.name.endswith(PICKLES):
                copied = folder / path.relative_to(files.root)
                copied.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copied)
    if transformer != files.root:
        _write_modules(folder, [replace(files.modules[0], path=""), *files.modules[1:]])
    elif files.is_listed:
        shutil.copyfile(files.root / MODULES, folder / MODULES)


def write(pipeline: Pipeline, folder: Path, width: int) -> None:
    """Writes a description beside a transformer whose hidden states have `width` values."""
    from safetensors.torch import save_file  # It imports torch.

    transformer: dict[str, Any] = {
        "max_seq_length": pipeline.max_seq_length,
        "do_lower_case": pipeline.do_lower_case,
    }
    if pipeline.chat_template is not None:
        chat = dict(pipeline.chat_template)
        message = _HIDDEN_STATES | {"format": chat.pop("format", "flat")}
        transformer |= {
            "modality_config": {"text": _HIDDEN_STATES, "message": message},
            "module_output_name": "token_embeddings",
            "processing_kwargs": {"chat_template": chat},
        }
    write_json(folder / "sentence_bert_config.json", transformer)
    settings = {key: getattr(pipeline, key) for key in _MODEL_SCHEMA}
    write_json(folder / _MODEL_CONFIG, settings | {"prompts": dict(pipeline.prompts)})
    # Older releases, vLLM and llama.cpp's converter read the flags, which have a fixed order.
    pooling: dict[str, Any] = {flag: x in pipeline.pooling for x, flag in POOLING_MODES.items()}
    if pipeline.pooling != tuple(mode for mode in POOLING_MODES if mode in pipeline.pooling):
        pooling = {"pooling_mode": pipeline.pooling}
    pooling |= {"word_embedding_dimension": width, "include_prompt": pipeline.include_prompt}
    write_json(folder / "1_Pooling" / "config.json", pooling)
    modules = [Module(_PACKAGE + "Transformer", ""), Module(_PACKAGE + "Pooling", "1_Pooling")]
    for step in pipeline.steps:
        kind = type(step).__name__
        modules.append(Module(_PACKAGE + kind, f"{len(modules)}_{kind}"))
        if not isinstance(step, Normalize):
            config, tensors = _stored(step)
            write_json(folder / modules[-1].path / "config.json", config)
            kept = {name: x.contiguous() for name, x in tensors.items() if x is not None}
            save_file(kept, folder / modules[-1].path / _WEIGHTS)
    _write_modules(folder, modules)


def _stored(step: Dense | LayerNorm) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a module's config and its tensors."""
    if isinstance(step, LayerNorm):
        return {"dimension": len(step.weight)}, {"norm.weight": step.weight, "norm.bias": step.bias}
    rows, columns = step.weight.shape
    config = {"in_features": columns, "out_features": rows, "bias": step.bias is not None}
    config |= {"use_residual": True} if step.residual is not None else {}
    tensors = {"linear.weight": step.weight, "linear.bias": step.bias}
    tensors["residual.weight"] = None if rows == columns else step.residual
    return config | {"activation_function": f"torch.nn.{step.activation}"}, tensors


def _write_modules(folder: Path, modules: list[Module]) -> None:
    entries = [{"idx": i, "name": str(i), **vars(each)} for i, each in enumerate(modules)]
    write_json(folder / MODULES, entries)
