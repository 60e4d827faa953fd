"""One file per format version. A released file never changes."""
