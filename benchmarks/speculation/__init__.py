"""Records how often real weights accept drafts, and replays that record with synthetic weights."""
