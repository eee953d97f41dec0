"""Our functions timed and measured beside their rivals. `run.py` is the entry point."""
