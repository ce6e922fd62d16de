"""Sends requests from an ingress to the replicas, and brings their tokens back."""
