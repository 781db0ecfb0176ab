"""What the store knows of its jobs: which ranks are alive, agreements, and deadlock detection."""
