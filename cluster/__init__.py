"""What spans requests and replicas. Nothing here imports torch or Ray."""
