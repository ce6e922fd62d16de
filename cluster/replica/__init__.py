"""One engine as a member of the cluster."""
