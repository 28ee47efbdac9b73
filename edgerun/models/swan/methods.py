"""The stages of training, and the ways of spending a budget that are compared."""

STAGES = ("detector", "controller", "ste", "skipgate", "soft-pruning", "hard-pruning")
# The stage that each method needs last.
LAST_STAGES = {
    "full": "detector",
    "none": "detector",
    "naive": "detector",
    "ste": "ste",
    "controller": "controller",
    "skipgate": "skipgate",
    "swan": "soft-pruning",
}
METHODS = tuple(LAST_STAGES)
# The layers of the methods that take no budget.
FIXED_LAYERS = {"full": 20, "none": 0}
BUDGETS = (4, 8, 16)
