"""The Python SDK. It imports only the model."""
