"""Long measurements, and the problems with known answers that they and the tests share."""
