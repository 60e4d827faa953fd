"""Running tool code apart from the server: isolation back ends, worker pools and the executor service."""
