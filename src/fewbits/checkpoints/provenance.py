"""Finds a model's name on the hub and its licence, in its card or its GGUF keys."""

import re
import warnings
from pathlib import Path
from typing import Any

from fewbits.checkpoints import hub, sentence_transformers
from fewbits.checkpoints.documents import CARD, is_licence, second_name
from fewbits.checkpoints.sources import downloaded_from_hub, gguf_file
from fewbits.contents.provenance import HUB, Provenance
from fewbits.utils.files import is_inner_path

_SNAPSHOT = re.compile(r".*/models--([\w.-]+)/snapshots/([0-9a-f]{40})(/.*)?")
_CARDS = second_name(CARD), CARD  # Where both give a key, the user's own counts.


def read_provenance(source: str) -> tuple[Provenance, dict[str, bytes]]:
    """Returns what a model says of itself, and its licence files by name.

    The name is empty for a local model that states none, since its folder's may be private.
    """
    repository = revision = None
    data: dict[str, Any] = {}
    files: list[Path] = []
    if model := source if isinstance(source, hub.HubModel) else downloaded_from_hub(source):
        repository, revision = model.name.repository, model.commit
        files = [*model.download_all(lambda name: name in _CARDS or is_licence(name)).glob("*")]
    elif source and Path(source).exists():
        if cached := _SNAPSHOT.fullmatch(Path(source).absolute().as_posix()):
            repository, revision = cached[1].replace("--", "/"), cached[2]
        if Path(source).is_dir():
            files = [*sentence_transformers.Files(source).root.iterdir()]
    if source and (file := gguf_file(source)):
        from fewbits.gguf.file.provenance import card_data_in  # It is slow to import.

        data = card_data_in(file.values)
    found = {path.name: path for path in sorted(files) if path.is_file()}
    for name in filter(found.__contains__, _CARDS):
        data |= _front_matter(found[name])
    # The original's licence keeps its second name, as the user's own may have the usual one.
    licences = {name: path.read_bytes() for name, path in found.items() if is_licence(name)}
    link = _text(data.get("license_link"))
    if link and not link.startswith(("https://", "http://")):
        link = link.removeprefix("./")
        if repository and is_inner_path(link):
            link = f"{HUB}{repository}/blob/{revision}/{link}"
        elif link not in licences:
            link = None
    # A fine-tune's card names a base model too, which is not the one that was quantized.
    bases = _texts(data.get("base_model")) if data.get("base_model_relation") == "quantized" else ()
    if len(bases) == 1 and is_repository(bases[0]):
        repository, revision = bases[0], None
    stated = _text(data.get("model_name")) or ""
    provenance = Provenance(
        name=repository.rpartition("/")[2] if repository else stated * _is_plain_name(stated),
        base_model=repository,
        revision=revision,
        license=",".join(_texts(data.get("license"))) or None,
        license_name=_text(data.get("license_name")),
        license_link=link,
        language=_texts(data.get("language")),
        pipeline_tag=_text(data.get("pipeline_tag")),
    )
    return provenance, licences


def is_repository(text: str) -> bool:
    return (name := hub.parse(text)) is not None and name.repository == text


def _is_plain_name(name: str) -> bool:
    """Older converters named a GGUF after the path that they were given."""
    return re.search(r"\w", name) is not None and not re.search(r"[/\\]", name)


def _front_matter(path: Path) -> dict[str, Any]:
    from huggingface_hub.repocard import REGEX_YAML_BLOCK, RepoCard  # It is slow to import.

    if not (block := REGEX_YAML_BLOCK.search(path.read_text("utf-8-sig", "replace"))):
        return {}
    try:
        card: Any = RepoCard(block[0])
    except Exception:  # The hub's client passes on the errors of its YAML parser.
        message = f"the front matter of {path} is not YAML, so the new card lacks its licence"
        warnings.warn(message, stacklevel=1)
        return {}
    return dict(card.data.to_dict())


def _texts(value: object) -> tuple[str, ...]:
    """Returns the strings in a value or a list, each on one line."""
    # YAML reads Norwegian's code as False.
    values = ["no" if x is False else x for x in value] if isinstance(value, list) else [value]
    lines = ("".join(c if c.isprintable() else " " for c in x) for x in values if type(x) is str)
    return tuple(filter(None, map(str.strip, lines)))


def _text(value: object) -> str | None:
    return next(iter(_texts(value)), None)
