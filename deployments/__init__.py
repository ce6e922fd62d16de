"""The ways to run Headrace: under Ray Serve, embedded in a program, and from the command line."""
