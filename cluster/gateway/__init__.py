"""Carries requests from an ingress to the replicas, and their tokens back."""
