"""The one learner, and the device pool that feeds it."""
