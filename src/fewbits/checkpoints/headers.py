"""Lists a safetensors checkpoint from its headers, on disk or on the hub, without torch."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from safetensors import SafetensorError, safe_open

from fewbits.checkpoints.claims import Entry, Header, Settings
from fewbits.checkpoints.foreign import (
    awq,
    bitsandbytes,
    block_fp8,
    compressed_tensors,
    gpt_oss,
    gptq,
    mlx,
)
from fewbits.checkpoints.hub import HubModel, explained
from fewbits.contents.fields import Array
from fewbits.contents.listing import Listed, Listing, Part
from fewbits.errors import InputError, UserError
from fewbits.numeric.dtypes import CodebookDType
from fewbits.numeric.formats import Format
from fewbits.numeric.names import parse_dtype
from fewbits.numeric.parts import parts_of
from fewbits.utils import limits
from fewbits.utils.schemas import check_keys, parse_json
from fewbits.utils.versions import TENSORS_KEY, VERSION_KEY, part_name, require_known_version


class _Recipe(TypedDict, total=False):
    overrides: list[tuple[str, str | None]] | dict[str, str | None]


class _Description(TypedDict):
    format: str
    shape: list[int]
    parts: list[str]
    dtype: Literal["float32", "bfloat16", "float16", "float64", "int8", "uint8"]
    transposed: bool
    folded: NotRequired[list[int]]
    strides: NotRequired[list[int]]
    compute: NotRequired[str | None]
    accumulate: NotRequired[str | None]


_Finder = Callable[[Header, Settings], Iterator[Listed]]
# The keys are values of quant_method. Where a config has none, each is tried in this order.
FINDERS: dict[str, tuple[_Finder, ...]] = {
    "bitsandbytes": (bitsandbytes.find,),
    "awq": (awq.find,),
    "gptq": (gptq.find,),
    "compressed-tensors": (compressed_tensors.find,),
    "fp8": (block_fp8.find, compressed_tensors.find),
    "mxfp8": (block_fp8.find,),
    "mxfp4": (gpt_oss.find,),
    "mlx": (mlx.find,),
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "fewbits": {"recipe": _Recipe | str},
    "awq": gptq.SETTINGS,
    "gptq": gptq.SETTINGS,
    "compressed-tensors": compressed_tensors.SETTINGS,
    "fp8": compressed_tensors.SETTINGS | block_fp8.SETTINGS,
    "mxfp8": block_fp8.SETTINGS,
}
_DTYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu", "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}  # fmt: skip
# A tensor that only describes another, such as its shape, takes a few hundred bytes at most.
_MAX_PEEKED_BYTES = 1 << 16
_LFS_POINTER = b"version https://git-lfs"


def _entry(code: str, shape: Sequence[int]) -> Entry:
    """Describes a stored tensor, given safetensors' code for its dtype."""
    bits = int(match[0]) if (match := re.search(r"\d+", code)) else 8
    return Entry(_DTYPES.get(code, code), tuple(shape), math.prod(shape) * bits // 8)


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Adds the file's name to any error about its contents that the block raises."""
    try:
        yield
    except SafetensorError as error:
        raise InputError(f"cannot read {where}: {error}; it is damaged or cut short") from None
    except UserError as error:
        raise InputError(f"cannot read {where}: {error}") from None


def descriptions_in(metadata: Iterable[Mapping[str, str]]) -> dict[str, Any]:
    """Returns the description of each tensor that fewbits packed, from the files' metadata."""
    descriptions: dict[str, Any] = {}
    for each in metadata:
        if VERSION_KEY in each:
            require_known_version(each[VERSION_KEY])
            descriptions |= parse_json(each.get(TENSORS_KEY, ""), dict, TENSORS_KEY)
    check_keys(descriptions, dict.fromkeys(descriptions, _Description))
    return descriptions


def list_files(paths: Sequence[Path], settings: Settings) -> Listing:
    entries: dict[str, Entry] = {}
    files: dict[str, Any] = {}
    metadata: list[Mapping[str, str]] = []

    def peek(name: str) -> Array:
        if entries[name].bytes > _MAX_PEEKED_BYTES:
            raise InputError(f"{name} is too large for what it should say")
        values: Array = files[name].get_tensor(name)
        return values

    with ExitStack() as stack:
        for path in paths:
            with reading(path):
                _require_fetched(path)
                file = stack.enter_context(safe_open(path, "numpy"))
                metadata.append(file.metadata() or {})
                names = file.keys()
                limits.require_at_most(len(files) + len(names), limits.TENSORS, "tensors")
                for name in names:
                    if name in files:
                        raise InputError(f"{name} is in another shard too")
                    part = file.get_slice(name)
                    files[name], entries[name] = file, _entry(part.get_dtype(), part.get_shape())
        with reading(paths[0] if len(paths) == 1 else paths[0].parent):
            return _listing(Header(entries, peek), metadata, settings)


def _require_fetched(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError("it is only a pointer of Git LFS; run `git lfs pull` in its folder")


def list_hub(model: HubModel, settings: Settings) -> Listing:
    """Lists the tensors of a model on the hub, downloading only the headers."""
    from huggingface_hub import errors, get_safetensors_metadata

    try:
        with explained(model, f"the header of {model}"):
            found = get_safetensors_metadata(model.name.repository, revision=model.commit)
    except (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError) as error:
        raise InputError(f"cannot read {model}: {error}") from None
    files = found.files_metadata.values()
    with reading(model):
        tensors = (item for file in files for item in file.tensors.items())
        entries = {name: _entry(info.dtype, info.shape) for name, info in tensors}
        return _listing(Header(entries), [file.metadata for file in files], settings)


def require_known_settings(settings: Settings) -> None:
    """Raises unless the keys of a quantization_config that its reader uses have the right types."""
    kinds = _SETTINGS.get(settings.get("quant_method", ""), {})
    check_keys(settings, {"kv_cache_scheme": dict | None} | kinds, "quantization_config.")


def _listing(header: Header, metadata: list[Mapping[str, str]], settings: Settings) -> Listing:
    """Lets each format claim its tensors, and lists the remaining ones as plain."""
    require_known_settings(settings)
    tensors, notes = [*_list_packed(header, metadata)], []
    kind = "fewbits" if tensors else settings.get("quant_method")
    for method, finders in FINDERS.items():
        for find in finders if kind in (None, method) else ():
            if found := [*find(header, settings)]:
                kind, tensors = method, tensors + found
    if kind not in (None, "fewbits", *FINDERS):
        notes.append(f"It is quantized with {kind}, which fewbits does not read.")
    recipe = settings.get("recipe") if kind == "fewbits" else None
    if cache := settings.get("kv_cache_scheme"):
        notes.append(f"Its KV cache is meant to be {cache.get('type')}{cache.get('num_bits')}.")
    elif isinstance(recipe, dict) and recipe.get("kv_cache") not in (None, "none", "auto"):
        notes.append(f"Its KV cache is {recipe['kv_cache']}.")
    plain = (Listed(name, e.shape, e.dtype, e.bytes) for name, e in header.left.items())
    return Listing(kind or "safetensors", [*tensors, *plain], notes)


def _list_packed(header: Header, metadata: list[Mapping[str, str]]) -> Iterator[Listed]:
    """Lists the tensors that fewbits itself packed."""
    for name, description in descriptions_in(metadata).items():
        if name not in header.left and len(metadata) == 1 and header.peek:
            continue  # A shard also describes the tensors that are in other shards.
        format, shape = Format(description["format"]), tuple(description["shape"])
        specs = parts_of(format, description["parts"])
        codes_shape, codes_dtype = specs["codes"].in_files(shape)
        header.take(name, [codes_dtype.name], codes_shape)
        parts = []
        for part in description["parts"][1:]:
            if part_name(name, part) in header.left:
                header.take(part_name(name, part))
            dtype = specs[part].dtype.name if part in specs else "unknown"
            parts.append(Part(part.replace("_", " "), dtype, f".{part}"))
        if isinstance(format.dtype, CodebookDType):
            parts.append(Part("codebook", "float32", "the format's name"))
        compute = description.get("compute") or parse_dtype(description["dtype"]).name
        is_integer = compute.startswith("int8") and format.dtype.bits <= 8
        usual_accumulation = "int32, then float32" if is_integer else "float32"
        yield Listed(
            name,
            shape,
            format.dtype.name,
            header.taken_bytes(),
            format.granularity,
            tuple(parts),
            compute,
            description.get("accumulate") or usual_accumulation,
        )
