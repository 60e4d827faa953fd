"""Pure decisions: access, masking, retries, claims and routing. No I/O."""
