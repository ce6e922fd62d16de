"""The Ray Serve application. Ingresses handle HTTP and routing, in front of the engine replicas."""
