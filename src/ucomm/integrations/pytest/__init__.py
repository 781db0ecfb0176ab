"""The pytest plugin, which runs a test on several ranks.

``plugin`` hooks into the user's pytest, ``job`` starts the ranks and reports for them, and ``rank``
runs another pytest on each. ``protocol`` has what those share.
"""
