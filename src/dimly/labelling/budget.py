"""Enforce a run's limits on requests and cost, by reserving each request's maximum cost before it is sent."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf, isfinite
from numbers import Real

from dimly.errors import DimlyError, format_money, option, python_or_cli, short_repr
from dimly.estimators.base import whole_number

# The default limit on the requests of one run.
MAX_REQUESTS = 5000


class Stopped(DimlyError):
    """Raised when a run cannot ask any more questions. The message says how to continue."""


class LimitReached(Stopped):
    """Raised when a run reaches the user's limit on requests or cost, as opposed to a fault."""


@dataclass
class Budget:
    """A run's limits on requests and cost, and what it has spent so far. Threads may share it.

    `price` is the price of a million input tokens and of a million output tokens. `tokens` counts the input and output
    tokens used so far.
    """

    max_requests: int = MAX_REQUESTS
    max_cost: float | None = None
    price: tuple[float, float] | None = None
    n_requests: int = 0
    tokens: list[int] = field(default_factory=lambda: [0, 0])
    # The cost reserved for each request in flight, and the largest reservation so far.
    _reserved: list[float] = field(default_factory=list)
    _largest_reservation: float = 0.0
    # Extra input and output tokens to reserve, because earlier requests exceeded their stated limits.
    _excess: tuple[int, int] = (0, 0)
    _changed: threading.Condition = field(default_factory=threading.Condition)

    def __post_init__(self) -> None:
        whole_number(python_or_cli("max_requests", "--max-requests"), self.max_requests, 0)
        if self.price is not None and not (
            isinstance(self.price, tuple | list) and len(self.price) == 2 and all(map(_is_money, self.price))
        ):
            raise DimlyError(
                f"{option('price', short_repr(self.price))}. Give two prices, for a million tokens in and out."
            )
        if self.max_cost is not None and not _is_money(self.max_cost):
            raise DimlyError(f"{option('max_cost', short_repr(self.max_cost))}. Give a number, 0 or more.")
        if self.max_cost is not None and self.price is None:
            example = python_or_cli("price=(0.15, 0.6)", "--price 0.15,0.6")
            raise DimlyError(f"A limit on the cost needs the price of a million tokens in and out, as in {example}.")

    def cost_of(self, read: int, written: int) -> float:
        """Return the cost of `read` input tokens and `written` output tokens, or 0 if there is no price."""
        return 0.0 if self.price is None else (read * self.price[0] + written * self.price[1]) / 1e6

    @property
    def cost(self) -> float:
        """The cost of the tokens used so far."""
        return self.cost_of(*self.tokens)

    @property
    def affordable_requests(self) -> float:
        """The estimated number of requests that the whole run can afford, including those already made.

        It assumes the mean cost so far, except that the last request must be able to reserve its maximum cost.
        """
        by_cost = (
            (self.max_cost - self._largest_reservation) / self.cost * self.n_requests + 1
            if self.max_cost and self.cost
            else inf
        )
        return min(self.max_requests, by_cost)

    @property
    def has_requests_in_flight(self) -> bool:
        """Whether any request has been started and has not finished."""
        return bool(self._reserved)

    @contextmanager
    def reserve(self, read: int, written: int) -> Iterator[list[int]]:
        """Reserve the maximum cost of a request with up to `read` input and `written` output tokens.

        Yield the list of the two reserved token counts, which the caller overwrites with the actual usage. Whatever the
        list holds on exit is charged. Raise LimitReached if the request would exceed a limit.
        """

        def tokens_to_reserve() -> list[int]:
            """Return the input and output tokens to reserve, allowing for earlier overruns."""
            return [read + self._excess[0], written + self._excess[1]]

        with self._changed:
            # Wait for the requests in flight, which may cost less than they reserved.
            self._changed.wait_for(lambda: self._can_afford(self.cost_of(*tokens_to_reserve())) or not self._reserved)
            reservation = self.cost_of(*(usage := tokens_to_reserve()))
            if self.n_requests >= self.max_requests:
                raise LimitReached(f"It stopped at {option('max_requests', self.max_requests)}.")
            if not self._can_afford(reservation) and not self.n_requests:
                raise LimitReached(
                    f"One request could cost {format_money(reservation)}. Raise {option('max_cost')} above that."
                )
            if not self._can_afford(reservation):
                raise LimitReached(f"It stopped at {option('max_cost', f'{self.max_cost:g}')}.")
            self.n_requests, self._largest_reservation = (
                self.n_requests + 1,
                max(self._largest_reservation, reservation),
            )
            self._reserved.append(reservation)
        reserved_tokens = usage.copy()
        try:
            yield usage
        finally:
            with self._changed:
                # A count that the caller did not overwrite is only the reservation, and shows no new excess.
                counts = zip(usage, reserved_tokens, (read, written), strict=True)
                self.note_excess(*((used - limit) * (used != reserved) for used, reserved, limit in counts))
                self._reserved.remove(reservation)
                self.tokens = [self.tokens[0] + usage[0], self.tokens[1] + usage[1]]
                self._changed.notify_all()

    def note_excess(self, excess_read: int, excess_written: int) -> None:
        """Note that a request exceeded its token limits, so that later requests reserve twice that excess.

        Hidden reasoning tokens are the usual cause.
        """
        self._excess = max(self._excess[0], 2 * excess_read), max(self._excess[1], 2 * excess_written)

    def _can_afford(self, reservation: float) -> bool:
        """Return whether this further reservation stays within the limit on cost."""
        return self.max_cost is None or self.cost + sum(self._reserved) + reservation <= self.max_cost

    def __str__(self) -> str:
        tokens = f", {sum(self.tokens):,} tokens" if any(self.tokens) else ""
        cost = "" if self.price is None else f", at a cost of {format_money(self.cost)}"
        return f"{self.n_requests:,} request(s){tokens}{cost}"


def _is_money(value: object) -> bool:
    """Return whether the value is a finite number that is not negative."""
    return isinstance(value, Real) and isfinite(value) and not value < 0
