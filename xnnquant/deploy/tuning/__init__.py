"""The budgets of `tune` and of the advice, where the search needs a `Program` to measure."""
