"""`Quote`: what a language model would be sent, and the most that it could cost."""

from dataclasses import dataclass, field
from math import inf

from dimly.checking.events import Voter
from dimly.errors import listed, money, shown
from dimly.labelling.budget import Budget
from dimly.labelling.questions import Questions, most_tokens_in

# About as many bytes make a token, and a plain reply has about as many tokens.
_BYTES_A_TOKEN, _USUAL_REPLY = 4, 10


@dataclass(frozen=True, repr=False)
class Quote:
    """`tokens` are the most that are read and written. `files` are those of a batch, where they were written."""

    instructions: str
    first_text: str
    what_goes: str
    n_texts: int
    n_requests: int
    tokens: tuple[int, int]
    most_cost: float | None
    usual_cost: float
    files: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, voter: Voter, questions: Questions, numbers: list[int], budget: Budget, max_tokens: int, where: str
    ) -> "Quote":
        """Price the questions with these `numbers`. `where` says when or where they are sent."""
        read = sum(most_tokens_in(voter, questions.texts[number]) for number in numbers)
        written = max_tokens * len(numbers)
        most = min(budget.cost_of(read, written), inf if budget.max_cost is None else budget.max_cost)
        return cls(
            voter.instructions,
            questions.texts[0][:2000],
            f"The column(s) {listed(voter.columns, 20)} go to {shown(voter.name)} {where}, and no others.",
            len(questions.texts),
            len(numbers),
            (read, written),
            None if budget.price is None else most,
            min(budget.cost_of(read // _BYTES_A_TOKEN, _USUAL_REPLY * len(numbers)), most),
        )

    def sentences(self) -> list[str]:
        """Say what is sent, how much of it, and at what cost."""
        size = (
            f"Of {self.n_texts:,} distinct texts, at most {self.n_requests:,} are asked about: at most "
            f"{self.tokens[0]:,} tokens in, and {self.tokens[1]:,} out."
        )
        if self.most_cost is None:
            cost = "For the cost, add the price of a million tokens in and out, as in --price 0.15,0.6."
        else:
            most, usual = (money(amount + 0.00005) for amount in (self.most_cost, self.usual_cost))
            cost = f"That costs at most {most}. With usual texts and replies, under {usual}."
        return [self.what_goes, size, cost]

    def __repr__(self) -> str:
        prompt = [
            "The instructions:",
            self.instructions,
            "",
            "The first row, as a message of its own:",
            self.first_text,
        ]
        return "\n".join([*prompt, "", *self.sentences()])
