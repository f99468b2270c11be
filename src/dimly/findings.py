"""Define `Finding`, a message that the user should know about a result."""

from dataclasses import dataclass
from typing import Literal

from dimly.archive import stored

# The phrase that messages use for a quantity that the evidence cannot identify.
UNDETERMINED = "not determined by these labels"
# The code of a finding that an optimisation did not converge.
NOT_CONVERGED = "not_converged"


@stored("finding")
@dataclass(frozen=True)
class Finding:
    """A message for the user about a result.

    Programs identify a finding by `code`, never by `text`. `source` names the source that it concerns, if any. `role`
    tells a plain remark from something that the labels leave undetermined, or that the fit assumes. If `warns` is true,
    the text is also listed in the fit's notes.
    """

    code: str
    text: str
    source: str | None = None
    role: Literal["remark", "undetermined", "assumption"] = "remark"
    warns: bool = False
