"""What a model lost, in figures and in words."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass

# Each verdict applies below its limit. The limits are rules of thumb, and affect only the wording.
_LIMITS = {
    "kl": (0.005, 0.05, 0.25, 1.0),
    "error": (0.02, 0.1, 0.3),
    "1 - cosine": (0.001, 0.005, 0.05),
    "disagreement": (0.03, 0.1, 0.25),
}
_VERDICTS = (
    "Almost nothing was lost",
    "A little was lost",
    "The loss is noticeable",
    "Much was lost",
    "The model is badly damaged",
)
_EFFECTS_ON_TEXT = (
    "",
    ": wording will drift, and long answers may change either way",
    ": expect other wording and some worse answers",
    ": expect clearly worse answers",
    "",
)
# Fewer results than this can show a large loss, but cannot show that the loss is small.
_FEWEST, _SMALL_LOSSES = 50, 2
_MOST_NAMED = 3


@dataclass(frozen=True)
class Report:
    """How a model differs from a reference. A figure that does not apply is None."""

    kl: float | None = None  # the mean over positions of KL(reference ‖ model), in nats
    kl_standard_error: float | None = None  # taking positions as independent
    top1: float | None = None  # the share of positions where both rank the same choice first
    perplexity: float | None = None  # only for a causal language model
    reference_perplexity: float | None = None
    tokens: int = 0  # the positions that were compared
    output_error: float | None = None  # ‖outputs - reference's‖ / ‖reference's‖
    weight_error: float | None = None  # the same ratio for the packed weights, given no inputs
    # An embedding model's mean cosine between each input's vector and the reference's.
    cosine: float | None = None
    pooling: str | None = None  # how those were pooled, in sentence-transformers' words
    inputs: int | None = None  # how many embeddings or scores were compared
    # For a model that gives one score, such as a reranker: the scores' root mean square error, and
    # the standard deviation of the reference's scores for one query.
    score_error: float | None = None
    score_spread: float | None = None
    order: float | None = None  # how often two of a query's passages keep their order
    same_best: float | None = None  # the share of queries whose best passage is the same
    coverage: float | None = None  # the share of the packed weights that the inputs ran
    unmeasured: tuple[str, ...] = ()  # the modules that hold the others
    # `kl` and its companions for the inputs that have images. Those above then cover the other
    # inputs, if there are any.
    image_kl: float | None = None
    image_kl_standard_error: float | None = None
    image_top1: float | None = None
    image_tokens: int = 0
    tower_error: float | None = None  # `output_error` of the vectors that stand for the images

    @property
    def reading(self) -> str:
        """The figures in plain words."""
        if self.weight_error is not None:
            return (
                f"The weights are off by {self.weight_error:.1%} of their size. "
                "Measuring the effect on the outputs needs inputs."
            )
        levels, finding = self._findings()
        level, count = max(levels, default=0), self.inputs or self.tokens
        is_of_text = self.perplexity is not None and self.score_error is None
        verdict = _VERDICTS[level] + _EFFECTS_ON_TEXT[level] * is_of_text
        if level < _SMALL_LOSSES and count < _FEWEST:
            unit = "input" if self.inputs else "position"
            verdict = f"A verdict needs {_FEWEST} {unit}s, and this rests on {count}"
        elif not levels:
            verdict = "The original gives all these inputs one score, so they allow no verdict"
        if not self.unmeasured:
            return f"{verdict}. {finding}."
        return (
            f"{verdict}. {finding}. This covers {math.floor(100 * (self.coverage or 0))}% of the "
            f"quantized weights: the inputs never ran {abridged(self.unmeasured)}."
        )

    def _findings(self) -> tuple[list[int], str]:
        """Returns the verdict's index by each figure that bears on it, and those in words."""
        if self.score_error is not None:
            finding = f"The scores are off by {self.score_error:.3g}"
            if not self.score_spread or self.order is None:
                return [], finding
            share = self.score_error / self.score_spread
            return [_level("error", share), _level("disagreement", 1 - self.order)], (
                f"{finding}, or {share:.1%} of their spread, and two of them keep their order "
                f"{self.order:.1%} of the time"
            )
        if self.cosine is not None:
            return [_level("1 - cosine", 1 - self.cosine)], (
                f"The embeddings, by {self.pooling} pooling, have a mean cosine of "
                f"{self.cosine:.4f} to the original's"
            )
        error = _level("error", self.output_error or 0)
        if self.kl is None or self.top1 is None:
            return [error], f"The outputs are off by {self.output_error:.1%} of their size"
        choice, changed = "token" if self.perplexity else "choice", round(100 * (1 - self.top1))
        finding = f"The likeliest {choice} differs at {changed} of 100 positions"
        if self.image_kl is not None and self.image_top1 is not None and self.image_kl != self.kl:
            finding += f" in text, and at {round(100 * (1 - self.image_top1))} with images"
        if self.perplexity:
            return [_level("kl", max(self.kl, self.image_kl or 0))], finding
        # The KL of outputs that are small, or that saturate a softmax, is small whatever changed.
        levels = [_level("kl", self.kl), error, _level("disagreement", 1 - self.top1)]
        return levels, f"{finding}, and the outputs are off by {self.output_error:.1%}"

    def _rows(self) -> list[tuple[str, str]]:
        """Returns the label and the text of each figure that is shown."""
        if self.weight_error is not None:
            return [("Weight error", f"{self.weight_error:.2%}")]
        rows = []
        if self.kl is not None:
            rows.append(("KL", f"{self.kl:.4f} ± {self.kl_standard_error:.4f} nats"))
        if self.perplexity is not None:
            rows.append(("Perplexity", f"{self.reference_perplexity:.2f} → {self.perplexity:.2f}"))
        if self.top1 is not None:
            rows.append(("Top-1 agreement", f"{self.top1:.1%}"))
        if self.image_kl is not None and self.image_kl != self.kl:
            kl = f"{self.image_kl:.4f} ± {self.image_kl_standard_error:.4f} nats"
            rows += ("KL, images", kl), ("Top-1, images", f"{self.image_top1:.1%}")
        if self.tower_error is not None:
            rows.append(("Tower error", f"{self.tower_error:.2%}"))
        if self.output_error is not None and self.perplexity is None:
            rows.append(("Output error", f"{self.output_error:.2%}"))
        if self.cosine is not None:
            rows.append(("Cosine", f"{self.cosine:.4f}"))
        if self.order is not None:
            rows += ("Score error", f"{self.score_error:.3g}"), ("Same order", f"{self.order:.1%}")
        return [*rows, ("Tokens" if self.perplexity else "Positions", f"{self.tokens:,}")]

    def __str__(self) -> str:
        return "\n".join([*(f"{name:<17}{value}" for name, value in self._rows()), self.reading])

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in self._rows())
        return f"<table>{rows}</table><p>{html.escape(self.reading, quote=False)}</p>"


def _level(figure: str, value: float) -> int:
    return sum(value >= limit for limit in _LIMITS[figure])


def abridged(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
