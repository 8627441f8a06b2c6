"""Spark turns logs into episodes; Petastorm stores and reads them."""
