"""What a worker does for `runner health`: it sends a heartbeat, and keeps off a device that is in use."""
