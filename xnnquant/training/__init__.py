"""What QAT needs in both flows: the train and eval modes, and batch norm that keeps training."""
