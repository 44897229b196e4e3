"""Data loading that skips and repeats no sample through a fault, a resize or a resume."""
