"""What serves a model. This folder is copied into each one, so it imports nothing else of the package.

Spark's executors import it too, so the heavier libraries are imported only where they are used.
"""
