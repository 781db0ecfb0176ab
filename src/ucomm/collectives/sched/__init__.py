"""Runs the schedules of ``algorithms`` with point-to-point messages."""
