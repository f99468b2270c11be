"""`Finding`: something that the user should know about a result."""

from dataclasses import dataclass
from typing import Literal

from dimly.archive import stored

UNDETERMINED = "not determined by these labels"
NOT_CONVERGED = "not_converged"


@stored("finding")
@dataclass(frozen=True)
class Finding:
    """Programs tell findings apart by `code`, and never by their words. One that `warns` is also a note of the fit."""

    code: str
    text: str
    source: str | None = None
    role: Literal["remark", "undetermined", "assumption"] = "remark"
    warns: bool = False
