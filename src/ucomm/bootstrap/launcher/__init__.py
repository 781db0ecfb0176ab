"""Starts and stops the processes of a job, on this host or over ssh."""
