"""What QAT adds to a graph: batch norm that keeps training, and the train and eval modes."""
