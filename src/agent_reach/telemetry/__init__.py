"""What a node tells monitoring systems about the calls that it finishes: metrics, spans and log lines."""
