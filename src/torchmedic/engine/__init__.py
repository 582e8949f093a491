"""Plans, launches, schedules, searches and compares. Nothing here imports torch or a worker."""
