"""`headrace doctor`: finds the bottleneck of a running deployment, and checks a host."""
