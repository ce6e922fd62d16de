"""Metrics and traces, made at the ingress from what replicas report."""
