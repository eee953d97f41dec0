"""Bias, activation and dropout in one pass."""
