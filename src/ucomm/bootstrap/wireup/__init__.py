"""How a process learns its rank and its store from whichever launcher started it."""
