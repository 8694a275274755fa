"""A model's name, original and licence, in the `general.*` keys of a GGUF file."""

import re
from collections.abc import Mapping
from typing import Any

from fewbits.contents.provenance import HUB, Provenance
from fewbits.gguf.file.header import Entries, entries_for
from fewbits.utils.versions import RELEASE

_NAME, _BASE = "general.name", "general.base_model."
# llama.cpp strips the white space around some tokens in any file whose name holds one of these.
_MARK = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)
_PADDING = 64  # for a header's alignment, and for a mark in the name
# In the file of --like, these tell of that file's own making and publisher.
_OUTDATED = _BASE, "general.url", "general.repo_url", "general.uuid", "general.doi"


def with_provenance(entries: Entries, provenance: Provenance | None) -> Entries:
    """Returns a file's metadata with the provenance in it. Its tokenizer stays as it was."""
    if provenance is None:
        return entries
    mark = _MARK.search(entries.get(_NAME, b"").decode("latin-1"))
    name = _MARK.sub(lambda found: " ".join(filter(None, found.groups())), provenance.name)
    values: dict[str, Any] = {
        _NAME: f"{name} ({mark[0]})" if mark else name,
        "general.quantized_by": f"fewbits {RELEASE}",
        "general.description": provenance.command and f"Made by: {provenance.command}",
        "general.license": provenance.license,
        "general.license.name": provenance.license_name,
        "general.license.link": provenance.license_link,
        "general.languages": [*provenance.language],
        "general.tags": provenance.pipeline_tag and [provenance.pipeline_tag],
    }
    if provenance.base_model:
        organization, _, model = provenance.base_model.rpartition("/")
        values |= {
            f"{_BASE}count": 1,
            f"{_BASE}0.name": model,
            f"{_BASE}0.organization": organization,
            f"{_BASE}0.version": provenance.revision,
            f"{_BASE}0.repo_url": HUB + provenance.base_model,
            "general.source.repo_url": HUB + provenance.base_model,
        }
    kept = {key: entry for key, entry in entries.items() if not key.startswith(_OUTDATED)}
    return kept | entries_for({key: value for key, value in values.items() if value})


def room_for(provenance: Provenance) -> int:
    """Returns more bytes than it adds to a file and its projector.

    They are rounded up, so that the smallest size which an error names holds for the next command.
    """
    size = sum(8 + len(key) + len(x) for key, x in with_provenance({}, provenance).items())
    return 2 * 1024 * (1 + (size + _PADDING) // 1024)


def card_data_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a file's keys under the names that a model card's front matter has for them.

    llama.cpp's converter lists the original's own ancestors as base models, so the original is
    taken from the key for the source.
    """
    name, url = str(values.get(_NAME, "")), str(values.get("general.source.repo_url"))
    return {
        "model_name": re.sub(rf" \(({_MARK.pattern})\)$", "", name, flags=re.IGNORECASE),
        "base_model": url.removeprefix(HUB) if url.startswith(HUB) else None,
        "base_model_relation": "quantized",
        "license": values.get("general.license"),
        "license_name": values.get("general.license.name"),
        "license_link": values.get("general.license.link"),
        "language": values.get("general.languages"),
    }
