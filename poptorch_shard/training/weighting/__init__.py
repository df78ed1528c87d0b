"""Gets the whole batch's loss, gradients and outputs from its parts: the data replicas' rows and the micro-batches.

A loss is some arithmetic on sums over the rows. The whole batch's is the same arithmetic on the sums of all parts:

    F.cross_entropy(logits, labels)         (a part's sum of losses) / (its number of labels)
                                            (all parts' sums, added) / (all parts' numbers, added)

The files, in the order in which to read them:

    tape.py           records that arithmetic, in every call of the model
    formula.py        is the arithmetic as a function of the sums, given a pattern that says which values are sums
    results.py        is what a call has returned, with a formula for each scalar and the dim of each tensor's rows
    comparison.py     finds the patterns and dims, by comparing the result of a few rows with that of those rows twice
    rehearsals.py     makes those two results, on made-up weights
    trials.py         says when to do that, and on which rows
    assumed.py        stands in for a trial, where there can be none
    terms.py          does that for `Trainer`, which needs a weight for each term of a loss
    totals.py         adds up the parts' sums
    accumulation.py   runs each part's backward pass, so that the gradients add up to the whole batch's
"""

from .accumulation import without_gradient
from .tape import Tape
from .terms import Terms, terms_of
from .totals import check_weight

__all__ = ["Tape", "Terms", "check_weight", "terms_of", "without_gradient"]
