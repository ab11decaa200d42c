"""Reads plans and tuning logs of format 1 in today's terms. Nothing else knows what release 1 called things."""
