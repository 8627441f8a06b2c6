"""Entry points. They parse arguments and call the driver."""
