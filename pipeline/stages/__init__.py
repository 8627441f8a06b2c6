"""The stages of a run. Each turns stored inputs into stored outputs."""
