"""Opening a model's checkpoint, of whatever kind, and checking it against the model's config."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fewbits.checkpoints import headers, sources
from fewbits.checkpoints.assembly import to_torch
from fewbits.checkpoints.integrity import checking
from fewbits.checkpoints.native import open_checkpoint
from fewbits.contents.listing import Listed, Listing
from fewbits.errors import InputError
from fewbits.gguf.model.reading import transformers_listing
from fewbits.models.carrying import Read, check_listing
from fewbits.models.mlx import reading


class Stored(NamedTuple):
    """A checkpoint's tensors, under transformers' names."""

    paths: list[Path]
    listing: Listing
    carried: list[Listed]  # those that the model has no place for
    read: Read


@contextmanager
def opened(source: sources.Source, config: Any) -> Iterator[Stored]:
    """Raises unless the headers fit the config. The digests are checked by the end of the block."""
    with ExitStack() as stack:
        if sources.is_gguf(source):
            sources.weight_files(source)  # This downloads them.
            file = sources.gguf_file(source)
            assert file is not None
            file.verify()
            with headers.reading(source):
                listing, fetch = transformers_listing(file, config)
            paths, read = file.paths, lambda name: to_torch(fetch(name))
        else:
            # Some kinds of model keep a head in a file of its own.
            extra = (sources.file_of(source, x) for x in getattr(type(config), "extra_files", ()))
            paths = [*dict.fromkeys([*sources.weight_files(source), *filter(None, extra)])]
            stack.enter_context(checking(paths))
            listing = headers.list_files(paths, sources.quantization_of(source))
            read = stack.enter_context(open_checkpoint(paths)).read
        if listing.kind not in ("safetensors", quant_method(config)):
            raise InputError(
                f"the weights of {source} are {listing.kind}'s, which its config does not say"
            )
        if listing.kind == "mlx":
            with headers.reading(source):
                listing, read = reading.transformers_listing(listing, read, config)
        for tensor in (each for each in listing.tensors if each.refusal):
            raise InputError(f"cannot read {source}: {tensor.name} {tensor.refusal}")
        yield Stored(paths, listing, check_listing(listing, config, source), read)


def quant_method(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return None if settings is None else str(dict(settings).get("quant_method"))
