"""The job's key-value store, through which ranks exchange addresses (PMI's KVS)."""
