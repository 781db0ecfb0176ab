"""Describes typed memory, and packs and reduces it."""
