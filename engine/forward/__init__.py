"""Queues one model's forward pass on the device, for the target model or a draft model."""
