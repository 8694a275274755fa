"""The names of a saved model's documents: the files that are for people, and that nothing loads."""

import re

CARD, REPORT, PLOT = "README.md", "fewbits-report.json", "fewbits-sizes.png"
LOSS_HEADING = "## What was lost"  # A README that has it was our card, even if it has been edited.
# A looser pattern would publish a user's own files, such as license_key.txt.
_LICENCE = re.compile(
    r"((model|weights|third.party)[-_ ])?(licen[cs]es?|copying|notices?|use_policy)"
    r"([-_. ](model|weights|code|agreement|mit|bsd|apache[-_.\d]*))?(\.(md|txt|rst|pdf))?",
    re.IGNORECASE,
)
_OURS = ".fewbits"


def is_licence(name: str) -> bool:
    """Tells whether a file holds a licence, or a notice or a policy that a licence refers to."""
    return _LICENCE.fullmatch(usual_name(name)) is not None


def is_document(name: str) -> bool:
    return usual_name(name) in (CARD, REPORT, PLOT) or is_licence(name)


def second_name(name: str) -> str:
    """Returns the name that a document takes if a file of the user's has its usual one."""
    stem, dot, suffix = name.partition(".")
    return stem + _OURS + dot + suffix


def usual_name(name: str) -> str:
    return name.replace(_OURS, "", 1)
