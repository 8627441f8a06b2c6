"""From logs to a first config."""
