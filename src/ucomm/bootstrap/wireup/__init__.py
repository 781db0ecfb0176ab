"""Wire-up: how a process learns its rank and finds its store, under whichever launcher.

Also the ports and published names by which separate jobs find each other.
"""
