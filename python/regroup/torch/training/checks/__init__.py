"""Finds wrong arithmetic before it commits: alarms, skipped steps, and audits of single passes."""
