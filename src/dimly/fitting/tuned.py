"""`Tuned`: a fine-tuned transformer, and how it joins the model that was fitted on frozen vectors."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dimly.archive import ROUNDED, stored
from dimly.arrays import Array, safe_log, softmax
from dimly.features.encoder import Encoder
from dimly.features.text import documents
from dimly.models.transformer import Texts, Transformer


@stored("tuned")
@dataclass(frozen=True, eq=False)
class Tuned:
    """Probabilities are by row and class.

    Attributes
    ----------
    transformer, base : The tuned model, and the name of the encoder that it started from.
    is_delivered : Whether predictions average it with the frozen model. Else it is only exported.
    scale : What the average's logarithms are multiplied by, to calibrate it.
    frozen : The training rows' probabilities from the frozen model.
    held_out, digest : The checked rows that the tuning has not seen; and a digest of the table that they are rows of.
    accuracy : The transformer's own on those rows: the estimate, its 95% interval and their count. It may be empty.
    """

    transformer: Transformer
    base: str
    is_delivered: bool
    scale: float
    frozen: Array = field(metadata=ROUNDED)
    held_out: Array
    digest: str
    accuracy: list[float]

    def joined(self, frozen: Array, texts: Texts) -> Array:
        """Return the delivered probabilities of these texts, given the frozen model's."""
        if not (self.is_delivered and texts):
            return frozen
        return average(frozen, softmax(self.transformer.logits(texts).T).T, self.scale)


def average(frozen: Array, tuned: Array, scale: float = 1.0) -> Array:
    """Return the mean of two models' probabilities, made sharper or flatter by `scale`."""
    return softmax(scale * safe_log(frozen + tuned).T).T.copy()


def texts_of(encoder: Encoder, table: Any) -> Texts:
    """Return what the transformer reads of each row."""
    frame = pd.DataFrame(encoder.in_training_order(table))
    columns = [documents(frame.iloc[:, j]) for j, kind in enumerate(encoder.kinds) if kind == "text"]
    return list(zip(*columns, strict=True))
