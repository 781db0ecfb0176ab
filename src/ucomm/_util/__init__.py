"""Helpers that every layer may use: settings, timeouts, framing, messages and host facts."""
