"""`Plan`: each option's forecast within a budget, and the one purchase that is recommended."""

from collections.abc import Mapping
from functools import cached_property
from math import floor, isfinite
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.comparison import voter_number
from dimly.diagnosis.planning.forecast import Option
from dimly.diagnosis.planning.more_checks import MoreChecks
from dimly.diagnosis.planning.more_votes import MoreVotes
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.errors import DimlyError, counted, money, option, shown, worded
from dimly.supervision.voted import Voted

CHECK = "check"
# A gain under this is not worth buying, and a dearer purchase must gain so much more than a cheaper one.
WORTHWHILE = 0.005
_CURVE_POINTS = 12


def check_prices(budget: Any, costs: Mapping[Any, Any]) -> None:
    """Refuse a budget or a cost that is not a positive number."""
    if not isinstance(costs, Mapping) or not costs:
        example = worded("costs={'check': 0.5, 'NAME': 0.002}", "--cost check=0.5 --cost NAME=0.002")
        raise DimlyError(f"Nothing has a price. Give each option's price for one row, as in {example}.")
    for what, value in {
        option("budget"): budget,
        **{f"The cost of {shown(name)}: ": costs[name] for name in costs},
    }.items():
        if isinstance(value, bool) or not (isinstance(value, Real) and isfinite(value) and float(value) > 0):
            raise DimlyError(f"{what.rstrip(':= ')} is {shown(value)}. Give a positive number, such as 0.5 or 100.")


def check_options(votes: CastVotes, costs: Mapping[Any, Any]) -> None:
    """Refuse a name that is neither a voter's nor `check`."""
    for name in (name for name in costs if name != CHECK):
        try:
            voter_number(votes, name)
        except DimlyError as error:
            raise DimlyError(f"{error.message} An option is a voter that has had a pilot, or {shown(CHECK)}.") from None


class Purchase(NamedTuple):
    """So many rows of each option, what they cost together, and their forecast gain."""

    rows: dict[str, int]
    cost: float
    gain: float


class Plan:
    """`picked_share` of any further checks would be picked rather than drawn."""

    def __init__(
        self, audit: Audit, accepting: Acceptance, budget: float, costs: Mapping[Any, float], picked_share: float = 0
    ) -> None:
        check_prices(budget, costs)
        if audit.has_people:
            raise DimlyError("These rows stand for many people each, so they have no label to check or to vote on.")
        check_options(votes := CastVotes.of(audit.given.of(Voted), len(audit.classes)), costs)
        self.budget, self.costs = float(budget), {str(name): float(cost) for name, cost in costs.items()}
        self.checks = MoreChecks(audit, accepting, picked_share)
        self.voters = {name: MoreVotes(audit, votes, voter_number(votes, name)) for name in self.costs if name != CHECK}
        self.options: dict[str, Option] = {name: self.voters.get(name, self.checks) for name in self.costs}
        self.accuracy = accepting.measured.accuracy().value

    def rows_for(self, name: str, money: float) -> int:
        """Return how many rows of an option the money buys."""
        return max(floor(min(money / self.costs[name] + 1e-9, self.options[name].n_open)), 0)

    def needs(self, name: str) -> str:
        """Say what an option needs before it can be forecast. Checks come before any pilot."""
        return self.options[name].needs and (self.checks.needs or self.options[name].needs)

    @cached_property
    def table(self) -> Any:
        """A line for each option, with the whole budget spent on it, best first."""
        lines = {}
        for name, choice in self.options.items():
            n_rows = self.rows_for(name, self.budget)
            afterwards = self.checks.afterwards(n_rows) if name == CHECK else (np.nan, np.nan)
            lines[name] = n_rows, n_rows * self.costs[name], *choice.gain(n_rows), *afterwards, self.needs(name)
        columns = ["rows", "cost", "gain", "lower", "upper", "width", "accepted", "needs"]
        table = pd.DataFrame(lines.values(), pd.Index(lines, name="option"), columns)
        return table.sort_values(["gain", "cost"], ascending=[False, True], kind="stable")

    @property
    def curves(self) -> Any:
        """The forecast accuracy of each option, by the money that is spent on it."""
        lines = []
        for name in (name for name in self.options if not self.needs(name)):
            steps = np.linspace(0, 1, _CURVE_POINTS) ** 2 * self.rows_for(name, self.budget)
            for n_rows in np.unique(steps.round().astype(int)).tolist():
                accuracies = np.clip(self.accuracy + np.array(self.options[name].gain(n_rows)), 0, 1)
                lines.append((name, n_rows * self.costs[name], *accuracies))
        return pd.DataFrame(lines, columns=["option", "cost", "accuracy", "lower", "upper"]).dropna()

    @cached_property
    def best(self) -> Purchase | None:
        """The cheapest purchase that gains about as much as any: one option, or a voter and then checks.

        It is None where none is worthwhile. What two voters gain together is not forecast, as they mend the same rows.
        """
        singles = {
            name: Purchase({name: line["rows"]}, line["cost"], line["gain"]) for name, line in self.table.iterrows()
        }
        purchases = [purchase for purchase in singles.values() if purchase.gain >= WORTHWHILE]
        if CHECK in singles and not self.checks.needs:
            purchases += [self._with_checks(bought) for bought in purchases if CHECK not in bought.rows]
        most = max((purchase.gain for purchase in purchases), default=0)
        nearly_best = (purchase for purchase in purchases if purchase.gain > most - WORTHWHILE)
        return min(nearly_best, key=lambda purchase: (purchase.cost, -purchase.gain), default=None)

    def _with_checks(self, votes: Purchase) -> Purchase:
        """Spend the rest on checks, which then find fewer errors to mend."""
        if not (n_checks := self.rows_for(CHECK, self.budget - votes.cost)):
            return votes
        errors_left = max(1 - votes.gain / max(1 - self.accuracy, 1e-9), 0)
        gain = votes.gain + errors_left * self.checks.gain(n_checks).value
        return Purchase(votes.rows | {CHECK: n_checks}, votes.cost + n_checks * self.costs[CHECK], gain)

    @property
    def recommendation(self) -> str:
        """One sentence on what to buy, and another on what could not be forecast."""
        needs = " and ".join(dict.fromkeys(filter(None, map(self.needs, self.options))))
        if all(map(self.needs, self.options)):
            return f"Nothing can be forecast yet: that needs {needs}."
        also = f" To forecast the rest, it needs {needs}." * bool(needs)
        if self.best is None:
            return f"Nothing is worth its price: no option is forecast to gain half a point of accuracy.{also}"
        parts = [
            f"check {counted(n_rows, 'more row')}"
            if name == CHECK
            else f"ask {shown(name)} about {counted(n_rows, 'more row')}"
            for name, n_rows in self.best.rows.items()
        ]
        said = ", and then ".join(parts)
        gain = f"about {100 * self.best.gain:.1f} points of accuracy"
        return f"{said[0].upper()}{said[1:]}: that costs {money(self.best.cost)}, and is forecast to gain {gain}.{also}"
