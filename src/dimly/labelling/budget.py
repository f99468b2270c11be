"""What a run may spend. The most that a request could cost is set aside before it is sent."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf, isfinite
from numbers import Real

from dimly.errors import DimlyError, money, option, shown, worded
from dimly.estimators.base import whole_number

MAX_REQUESTS = 5000


class Stopped(DimlyError):
    """No more can be asked in this run. The message says how to go on."""


class LimitReached(Stopped):
    """The user's own limit has stopped the run, and no fault."""


@dataclass
class Budget:
    """`price` is that of a million tokens read, and of a million written. `tokens` have been, so far."""

    max_requests: int = MAX_REQUESTS
    max_cost: float | None = None
    price: tuple[float, float] | None = None
    n_requests: int = 0
    tokens: list[int] = field(default_factory=lambda: [0, 0])
    _reserved: list[float] = field(default_factory=list)
    _dearest: float = 0.0
    # The tokens read and written that are set aside beyond a request's stated limits, since some have passed theirs.
    _excess: tuple[int, int] = (0, 0)
    _changed: threading.Condition = field(default_factory=threading.Condition)

    def __post_init__(self) -> None:
        whole_number(worded("max_requests", "--max-requests"), self.max_requests, 0)
        if self.price is not None and not (
            isinstance(self.price, tuple | list) and len(self.price) == 2 and all(map(_is_money, self.price))
        ):
            raise DimlyError(f"{option('price', shown(self.price))}. Give two prices, for a million tokens in and out.")
        if self.max_cost is not None and not _is_money(self.max_cost):
            raise DimlyError(f"{option('max_cost', shown(self.max_cost))}. Give a number, 0 or more.")
        if self.max_cost is not None and self.price is None:
            example = worded("price=(0.15, 0.6)", "--price 0.15,0.6")
            raise DimlyError(f"A limit on the cost needs the price of a million tokens in and out, as in {example}.")

    def cost_of(self, read: int, written: int) -> float:
        return 0.0 if self.price is None else (read * self.price[0] + written * self.price[1]) / 1e6

    @property
    def cost(self) -> float:
        return self.cost_of(*self.tokens)

    @property
    def room(self) -> float:
        """About how many requests the whole run can make. The last one needs room for the most that it could cost."""
        by_cost = (
            (self.max_cost - self._dearest) / self.cost * self.n_requests + 1 if self.max_cost and self.cost else inf
        )
        return min(self.max_requests, by_cost)

    @property
    def has_requests_in_flight(self) -> bool:
        return bool(self._reserved)

    @contextmanager
    def request(self, read: int, written: int) -> Iterator[list[int]]:
        """Set aside the cost of a request with these limits. It is charged, unless the yielded tokens are corrected."""

        def foreseen() -> list[int]:
            return [read + self._excess[0], written + self._excess[1]]

        with self._changed:
            # Requests in flight may turn out to be cheaper.
            self._changed.wait_for(lambda: self._can_afford(self.cost_of(*foreseen())) or not self._reserved)
            most = self.cost_of(*(usage := foreseen()))
            if self.n_requests >= self.max_requests:
                raise LimitReached(f"It stopped at {option('max_requests', self.max_requests)}.")
            if not self._can_afford(most) and not self.n_requests:
                raise LimitReached(f"One request could cost {money(most)}. Raise {option('max_cost')} above that.")
            if not self._can_afford(most):
                raise LimitReached(f"It stopped at {option('max_cost', f'{self.max_cost:g}')}.")
            self.n_requests, self._dearest = self.n_requests + 1, max(self._dearest, most)
            self._reserved.append(most)
        before = usage.copy()
        try:
            yield usage
        finally:
            with self._changed:
                # What was only foreseen is no sign of a further excess.
                counts = zip(usage, before, (read, written), strict=True)
                self.foresee(*((now - limit) * (now != then) for now, then, limit in counts))
                self._reserved.remove(most)
                self.tokens = [self.tokens[0] + usage[0], self.tokens[1] + usage[1]]
                self._changed.notify_all()

    def foresee(self, excess_read: int, excess_written: int) -> None:
        """Note by how much a request has passed its limits, as hidden reasoning does. The next may go twice as far."""
        self._excess = max(self._excess[0], 2 * excess_read), max(self._excess[1], 2 * excess_written)

    def _can_afford(self, most: float) -> bool:
        return self.max_cost is None or self.cost + sum(self._reserved) + most <= self.max_cost

    def __str__(self) -> str:
        tokens = f", {sum(self.tokens):,} tokens" if any(self.tokens) else ""
        cost = "" if self.price is None else f", at a cost of {money(self.cost)}"
        return f"{self.n_requests:,} request(s){tokens}{cost}"


def _is_money(value: object) -> bool:
    return isinstance(value, Real) and isfinite(value) and not value < 0
