"""Match the evidence about new rows to the sources that a fitted model knows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from scipy import sparse

from dimly.arrays import Label
from dimly.errors import DimlyError, short_repr
from dimly.features.encoder import Encoder
from dimly.kinds.keywords import match_keywords
from dimly.label_model.recall import apply_learnt
from dimly.supervision.classes import Vocabulary
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.source import Channels, FittedSource, Source


def match_to_fitted_sources(
    evidence: Evidence, known: Mapping[str, FittedSource], classes: Sequence[Label], encoder: Encoder, X: Any
) -> tuple[Evidence, Channels]:
    """Match new evidence to the fit's sources, and return it with their learnt parameters and channels.

    `known` has what the fit learnt of each source, by name. `classes` are the fit's classes, in the order of
    `evidence.classes`, which may hold them as text.
    """
    voter_sources = [name for name, learnt in known.items() if learnt.voters not in ([], [None])]
    sources: list[Source] = []
    # A source with an unknown name takes the name of the similar known source with which it shares the most voters.
    for source in filter(len, evidence.observed):
        unclaimed = [
            name for name in voter_sources if all(name != taken.name for taken in (*evidence.sources, *sources))
        ]
        n_shared_voters = {name: len(set(source.voters).intersection(known[name].voters)) for name in unclaimed}
        similar = [
            name
            for name in unclaimed
            if n_shared_voters[name] or isinstance(source, PseudoLabels) == ("answer_weights" in known[name].numbers)
        ]
        similar = [name for name in similar if n_shared_voters[name] or "phrases" not in known[name].numbers]
        needs_renaming = source.name not in known and None not in source.voters and similar
        sources.append(
            replace(source, name=max(similar, key=n_shared_voters.__getitem__)) if needs_renaming else source
        )
    # Match the fit's keywords in the new texts, unless the evidence already has that source.
    for name, learnt in known.items():
        if "phrases" in learnt.numbers and all(name != source.name for source in sources):
            pairs = zip(evidence.classes, classes, strict=True)
            as_in_evidence = {fitted_label: label for label, fitted_label in pairs}
            phrases = [(as_in_evidence[label], phrase) for label, phrase in learnt.numbers["phrases"]]
            keyword_source = match_keywords(
                _keyword_texts(encoder, X, name, learnt.numbers.get("columns", [])), phrases, Vocabulary(name, None)
            )
            sources.append(replace(keyword_source, name=name).aligned(evidence.classes))
    return apply_learnt(known, evidence.with_sources(sources))


def _keyword_texts(encoder: Encoder, X: Any, source: str, column_names: list[str]) -> Any:
    """Return the columns of X to match keywords in, or raise DimlyError if there are none.

    They are `column_names` if X has them all, or else the model's text columns, or else its categorical ones.
    """
    frame = pd.DataFrame(None if X is None or sparse.issparse(X) else X)
    if column_names and set(column_names) <= set(frame.columns):
        return frame[column_names]
    text_columns = [j for j, kind in enumerate(encoder.kinds) if kind == "text"]
    text_columns = text_columns or [j for j, kind in enumerate(encoder.kinds) if kind == "category"]
    if not text_columns or not frame.size:
        raise DimlyError(
            f"The keywords {short_repr(source)} need the texts, and X has none. Add the column, or add dimly.keywords "
            "to y."
        )
    return encoder.align_columns(frame).iloc[:, text_columns]
