"""The one call path: admit, run, settle. Start reading at `pipeline.py`."""
