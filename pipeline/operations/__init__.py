"""What running unattended takes: a lock, a history, retention, a webhook, schedules, and watching the data."""
