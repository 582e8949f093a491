"""Hypothesis draws the same examples on each run, however busy the machine is."""

from hypothesis import HealthCheck, settings

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    max_examples=60,
)
