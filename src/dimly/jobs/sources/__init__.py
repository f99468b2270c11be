"""The kinds of `[[source]]`. Every class is text here."""

from dimly.jobs.sources import groups, rows, voters
from dimly.jobs.spec import SourceSpec

SOURCES: dict[str, type[SourceSpec]] = {
    spec.model_fields["kind"].default: spec for module in (rows, voters, groups) for spec in module.SPECS
}
