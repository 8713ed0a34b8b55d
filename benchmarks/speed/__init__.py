"""Time and memory through every interface, beside the peers and at growing sizes."""
