"""Forecast the gain of each way to spend a budget, and recommend one purchase."""

from collections.abc import Mapping
from functools import cached_property
from math import floor, isfinite
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dimly.diagnosis.accuracy.acceptance import Acceptance
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.comparison import voter_index
from dimly.diagnosis.planning.forecast import Option
from dimly.diagnosis.planning.more_checks import MoreChecks
from dimly.diagnosis.planning.more_votes import MoreVotes
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.errors import DimlyError, format_count, format_money, option, python_or_cli, short_repr
from dimly.supervision.voted import Voted

# The name of the option to buy more checks. Every other option is named after a voter.
CHECK = "check"
# The smallest gain in accuracy that is worth buying. A costlier purchase must beat a cheaper one by this much too.
WORTHWHILE = 0.005
# The number of points on each option's curve of accuracy against cost.
_CURVE_POINTS = 12


def check_prices(budget: Any, costs: Mapping[Any, Any]) -> None:
    """Raise DimlyError unless there are costs, and the budget and every cost are positive numbers."""
    if not isinstance(costs, Mapping) or not costs:
        example = python_or_cli("costs={'check': 0.5, 'NAME': 0.002}", "--cost check=0.5 --cost NAME=0.002")
        raise DimlyError(f"Nothing has a price. Give each option's price for one row, as in {example}.")
    for what, value in {
        option("budget"): budget,
        **{f"The cost of {short_repr(name)}: ": costs[name] for name in costs},
    }.items():
        if isinstance(value, bool) or not (isinstance(value, Real) and isfinite(value) and float(value) > 0):
            raise DimlyError(
                f"{what.rstrip(':= ')} is {short_repr(value)}. Give a positive number, such as 0.5 or 100."
            )


def check_options(votes: CastVotes, costs: Mapping[Any, Any]) -> None:
    """Raise DimlyError if a key of `costs` is neither a voter's name nor "check"."""
    for name in (name for name in costs if name != CHECK):
        try:
            voter_index(votes, name)
        except DimlyError as error:
            raise DimlyError(
                f"{error.message} An option is a voter that has had a pilot, or {short_repr(CHECK)}."
            ) from None


class Purchase(NamedTuple):
    """The number of rows to buy of each option, their total cost, and their forecast gain in accuracy."""

    rows: dict[str, int]
    cost: float
    gain: float


class Plan:
    """The forecast gain of each way to spend a budget, and the purchase to recommend.

    `costs` has each option's price for one row. `picked_share` is the share of new checks that would go to the least
    confident rows instead of random ones.
    """

    def __init__(
        self, audit: Audit, acceptance: Acceptance, budget: float, costs: Mapping[Any, float], picked_share: float = 0
    ) -> None:
        check_prices(budget, costs)
        if audit.has_people:
            raise DimlyError("A plan needs rows that can be checked or voted on, but these stand for many people each.")
        check_options(votes := CastVotes.of(audit.given.of(Voted), len(audit.classes)), costs)
        self.budget, self.costs = float(budget), {str(name): float(cost) for name, cost in costs.items()}
        self.checks = MoreChecks(audit, acceptance, picked_share)
        self.voters = {name: MoreVotes(audit, votes, voter_index(votes, name)) for name in self.costs if name != CHECK}
        self.options: dict[str, Option] = {name: self.voters.get(name, self.checks) for name in self.costs}
        self.accuracy = acceptance.measured.accuracy().value

    def rows_for(self, name: str, money: float) -> int:
        """Return how many rows of the option `name` can be bought for `money`, up to the rows that are left."""
        return max(floor(min(money / self.costs[name] + 1e-9, self.options[name].n_open)), 0)

    def needs(self, name: str) -> str:
        """Return what is missing before an option can be forecast, or "". Missing checks come before a pilot."""
        return self.options[name].needs and (self.checks.needs or self.options[name].needs)

    @cached_property
    def table(self) -> Any:
        """A line for each option, with the forecast if the whole budget is spent on it, best first."""
        lines = {}
        for name, choice in self.options.items():
            n_rows = self.rows_for(name, self.budget)
            afterwards = self.checks.forecast_width_and_accepted(n_rows) if name == CHECK else (np.nan, np.nan)
            lines[name] = n_rows, n_rows * self.costs[name], *choice.gain(n_rows), *afterwards, self.needs(name)
        columns = ["rows", "cost", "gain", "lower", "upper", "width", "accepted", "needs"]
        table = pd.DataFrame(lines.values(), pd.Index(lines, name="option"), columns)
        return table.sort_values(["gain", "cost"], ascending=[False, True], kind="stable")

    @property
    def curves(self) -> Any:
        """The forecast accuracy of each option, with its range, at several amounts spent."""
        lines = []
        for name in (name for name in self.options if not self.needs(name)):
            steps = np.linspace(0, 1, _CURVE_POINTS) ** 2 * self.rows_for(name, self.budget)
            for n_rows in np.unique(steps.round().astype(int)).tolist():
                accuracies = np.clip(self.accuracy + np.array(self.options[name].gain(n_rows)), 0, 1)
                lines.append((name, n_rows * self.costs[name], *accuracies))
        return pd.DataFrame(lines, columns=["option", "cost", "accuracy", "lower", "upper"]).dropna()

    @cached_property
    def best(self) -> Purchase | None:
        """The cheapest purchase whose gain is close to the highest, or None if none is worthwhile.

        A purchase is one option, or a voter and then checks. Two voters together are not forecast, since they would
        correct the same rows.
        """
        singles = {
            name: Purchase({name: line["rows"]}, line["cost"], line["gain"]) for name, line in self.table.iterrows()
        }
        purchases = [purchase for purchase in singles.values() if purchase.gain >= WORTHWHILE]
        if CHECK in singles and not self.checks.needs:
            purchases += [self._with_checks(bought) for bought in purchases if CHECK not in bought.rows]
        highest_gain = max((purchase.gain for purchase in purchases), default=0)
        nearly_best = (purchase for purchase in purchases if purchase.gain > highest_gain - WORTHWHILE)
        return min(nearly_best, key=lambda purchase: (purchase.cost, -purchase.gain), default=None)

    def _with_checks(self, votes: Purchase) -> Purchase:
        """Return the purchase `votes` with the rest of the budget spent on checks, which then find fewer errors."""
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
        also = f" Forecasting the other options needs {needs}." * bool(needs)
        if self.budget < min(self.costs[name] for name in self.options if not self.needs(name)):
            return f"The budget buys no row.{also}"
        if self.best is None:
            return f"Nothing is worth its price: no option is forecast to gain half a point of accuracy.{also}"
        parts = [
            f"check {format_count(n_rows, 'more row')}"
            if name == CHECK
            else f"ask {short_repr(name)} about {format_count(n_rows, 'more row')}"
            for name, n_rows in self.best.rows.items()
        ]
        action = ", and then ".join(parts)
        gain = f"about {100 * self.best.gain:.1f} points of accuracy"
        cost = format_money(self.best.cost)
        return f"{action[0].upper()}{action[1:]}: that costs {cost}, and is forecast to gain {gain}.{also}"
