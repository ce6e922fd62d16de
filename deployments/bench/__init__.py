"""`headrace bench`: measures an engine against its hardware's limits, or load-tests a server."""
