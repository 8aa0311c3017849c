"""The one reader of the user's data, which all tasks share."""
