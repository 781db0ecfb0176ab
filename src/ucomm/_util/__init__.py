"""Helpers that know nothing of communication: settings, formatting, and facts about the host."""
