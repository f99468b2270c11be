"""Show what a language model would be sent, and estimate the cost, before anything is sent."""

from dataclasses import dataclass, field
from math import inf

from dimly.checking.events import Voter
from dimly.errors import format_list, format_money, short_repr
from dimly.labelling.budget import Budget
from dimly.labelling.questions import Questions, max_input_tokens

# The typical number of bytes in a token, and of tokens in a reply without reasoning.
_BYTES_PER_TOKEN, _TYPICAL_REPLY_TOKENS = 4, 10


@dataclass(frozen=True, repr=False)
class Quote:
    """A preview of a run: its prompt, its number of requests, and its maximum and typical cost.

    `columns_sentence` is a sentence on which columns are sent where. `tokens` has upper bounds on the input and output
    tokens. `worst_case_cost` is None without a price. `files` lists the batch request files, if any were written.
    """

    instructions: str
    first_text: str
    columns_sentence: str
    n_texts: int
    n_requests: int
    tokens: tuple[int, int]
    worst_case_cost: float | None
    typical_cost: float
    files: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, voter: Voter, questions: Questions, numbers: list[int], budget: Budget, max_tokens: int, where: str
    ) -> "Quote":
        """Estimate the cost of the questions with the indices `numbers`. `where` says when or where they are sent."""
        input_tokens = sum(max_input_tokens(voter, questions.texts[number]) for number in numbers)
        output_tokens = max_tokens * len(numbers)
        max_cost = min(budget.cost_of(input_tokens, output_tokens), inf if budget.max_cost is None else budget.max_cost)
        return cls(
            voter.instructions,
            questions.texts[0][:2000],
            f"The column(s) {format_list(voter.columns, 20)} go to {short_repr(voter.name)} {where}, and no others.",
            len(questions.texts),
            len(numbers),
            (input_tokens, output_tokens),
            None if budget.price is None else max_cost,
            min(budget.cost_of(input_tokens // _BYTES_PER_TOKEN, _TYPICAL_REPLY_TOKENS * len(numbers)), max_cost),
        )

    def sentences(self) -> list[str]:
        """Return sentences on which columns are sent, how many requests and tokens that takes, and the cost."""
        size = (
            f"Of {self.n_texts:,} distinct texts, at most {self.n_requests:,} are asked about: at most "
            f"{self.tokens[0]:,} tokens in, and {self.tokens[1]:,} out."
        )
        if self.worst_case_cost is None:
            cost = "For the cost, add the price of a million tokens in and out, as in --price 0.15,0.6."
        else:
            maximum, typical = (format_money(amount + 0.00005) for amount in (self.worst_case_cost, self.typical_cost))
            cost = f"That costs at most {maximum}. With usual texts and replies, under {typical}."
        return [self.columns_sentence, size, cost]

    def __repr__(self) -> str:
        prompt = [
            "The instructions:",
            self.instructions,
            "",
            "The first row, as a message of its own:",
            self.first_text,
        ]
        return "\n".join([*prompt, "", *self.sentences()])
