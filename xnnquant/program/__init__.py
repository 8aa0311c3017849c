"""Methods with shared weights and state: lowering, verification and the saved state."""
