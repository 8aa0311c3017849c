"""From the user's model and samples to private graphs and their signatures."""
