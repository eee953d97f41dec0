"""The name of a converted MLP's `forward` in pickles of format 1."""

from .migration import migrate_forward

BlockForward = migrate_forward
