"""What runs inside a worker process: the handlers of the requests in `core.protocol`."""
