"""Map each `kind` of `[[source]]` to the class that builds it. All class labels are text in this package."""

from dimly.jobs.sources import groups, rows, voters
from dimly.jobs.spec import SourceSpec

SOURCES: dict[str, type[SourceSpec]] = {
    spec.model_fields["kind"].default: spec for module in (rows, voters, groups) for spec in module.SPECS
}
