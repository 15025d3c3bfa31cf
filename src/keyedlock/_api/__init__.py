"""What users name: errors, events, rates, keys, options, and the protocols of backends."""
