"""Output layers fused with what scores their logits, so that the logits are never held whole.

`plan` picks a schedule, `chunks` is the one loop that runs it, and a `Criterion` is what differs
from one head to the next.
"""
