"""The log-probabilities of chosen tokens, and entropy."""
