"""What a model lost, in figures and in words."""

import math
from dataclasses import dataclass

# Each verdict applies below its limit. The limits are rules of thumb, and affect only the wording.
_KL_VERDICTS = (
    (0.005, "Almost nothing was lost"),
    (0.05, "A little was lost: wording will drift, answers will seldom change"),
    (0.25, "The loss is noticeable: expect other wording and some worse answers"),
    (1.0, "Much was lost: expect clearly worse answers"),
    (math.inf, "The model is badly damaged"),
)
_OUTPUT_VERDICTS = (
    (0.02, "Almost nothing was lost"),
    (0.1, "A little was lost"),
    (0.3, "The loss is noticeable"),
    (math.inf, "Much was lost"),
)
_COSINE_VERDICTS = (  # The limits are on 1 - cosine.
    (0.001, "Almost nothing was lost"),
    (0.005, "A little was lost"),
    (0.05, "The loss is noticeable"),
    (math.inf, "Much was lost"),
)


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
    # An embedding model's mean cosine between each input's pooled embedding and the reference's.
    cosine: float | None = None
    pooling: str | None = None  # how those were pooled, in sentence-transformers' words

    @property
    def reading(self) -> str:
        """The figures in plain words."""
        if self.kl is not None and self.top1 is not None:
            changed = round(100 * (1 - self.top1))
            choice = "token" if self.perplexity else "choice"
            return (
                f"{_verdict(_KL_VERDICTS, self.kl)}. "
                f"The likeliest {choice} differs at {changed} of 100 positions."
            )
        if self.cosine is not None:
            return (
                f"{_verdict(_COSINE_VERDICTS, 1 - self.cosine)}. The embeddings, by {self.pooling} "
                f"pooling, have a mean cosine of {self.cosine:.4f} to the original's."
            )
        if self.output_error is not None:
            verdict = _verdict(_OUTPUT_VERDICTS, self.output_error)
            return f"{verdict}. The outputs are off by {self.output_error:.1%} of their size."
        return (
            f"The weights are off by {self.weight_error:.1%} of their size. "
            "Measuring the effect on the outputs needs inputs."
        )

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
        if self.output_error is not None and self.perplexity is None:
            rows.append(("Output error", f"{self.output_error:.2%}"))
        if self.cosine is not None:
            rows.append(("Cosine", f"{self.cosine:.4f}"))
        return [*rows, ("Tokens" if self.perplexity else "Positions", f"{self.tokens:,}")]

    def __str__(self) -> str:
        return "\n".join([*(f"{name:<17}{value}" for name, value in self._rows()), self.reading])

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in self._rows())
        return f"<table>{rows}</table><p>{self.reading}</p>"


def _verdict(verdicts: tuple[tuple[float, str], ...], figure: float) -> str:
    return next(text for limit, text in verdicts if figure < limit)
