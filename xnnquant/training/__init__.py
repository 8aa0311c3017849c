"""What QAT adds to a graph: batch norm that keeps training, the train and eval modes, and points in each trace."""
