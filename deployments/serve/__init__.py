"""The Ray Serve application: ingresses that speak HTTP and route, in front of engine replicas."""
