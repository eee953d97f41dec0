"""The softmaxes."""
