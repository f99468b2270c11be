"""Hold a fine-tuned transformer, and average it with the frozen model, which is fitted on fixed embeddings."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dimly.archive import ROUNDED, stored
from dimly.arrays import Array, safe_log, softmax
from dimly.features.encoder import Encoder
from dimly.features.text import cells_as_text
from dimly.models.transformer import Texts, Transformer


@stored("tuned")
@dataclass(frozen=True, eq=False)
class Tuned:
    """A fine-tuned transformer, with what is needed to average it with the frozen model.

    Probabilities have shape (n_rows, n_classes).

    Attributes
    ----------
    transformer, base : The fine-tuned model, and the name of the pretrained encoder that it started from.
    is_delivered : Whether predictions average it with the frozen model. Otherwise it can only be exported.
    scale : The factor on the average's log-probabilities that calibrates it.
    frozen : The training rows' probabilities from the frozen model.
    held_out, digest : The positions of the checks that fine-tuning has not seen, and a hash of their table.
    accuracy : The transformer's accuracy on those checks as [estimate, lower, upper, count], with a 95% confidence
        interval. It is empty if no check was held out.
    """

    transformer: Transformer
    base: str
    is_delivered: bool
    scale: float
    frozen: Array = field(metadata=ROUNDED)
    held_out: Array
    digest: str
    accuracy: list[float]

    def averaged_with(self, frozen: Array, texts: Texts) -> Array:
        """Return the final probabilities of the texts: the calibrated average of `frozen` and the transformer's.

        If the transformer is not delivered, return `frozen` unchanged.
        """
        if not (self.is_delivered and texts):
            return frozen
        return average_probabilities(frozen, softmax(self.transformer.logits(texts).T).T, self.scale)


def average_probabilities(frozen: Array, tuned: Array, scale: float = 1.0) -> Array:
    """Return the mean of two models' probabilities, raised to the power `scale` and renormalised."""
    return softmax(scale * safe_log(frozen + tuned).T).T.copy()


def texts_of(encoder: Encoder, table: Any) -> Texts:
    """Return the transformer's input: for each row, a tuple with the text of each text column."""
    frame = pd.DataFrame(encoder.align_columns(table))
    columns = [cells_as_text(frame.iloc[:, j]) for j, kind in enumerate(encoder.kinds) if kind == "text"]
    return list(zip(*columns, strict=True))
