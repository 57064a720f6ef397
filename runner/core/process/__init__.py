"""A worker process: starting it, the messages to and from it, and deciding when it has hung."""
