"""What every API and the library share: one kind of request for the engine, and one kind of reply."""
