"""Checks of the simulator itself, which test_simulator.py runs."""
