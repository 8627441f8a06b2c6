"""How large things may be. docs/logs.md lists these, with the limits on text in `text_files`."""

MAX_FIELDS = 20_000
MAX_COLUMNS = MAX_FIELDS + 100  # Or different keys, in a text file. Spark would take minutes to plan for more.
MAX_LEVELS = 20_000  # Rarer texts of a field are stored as unseen.
MAX_CHOICES = MAX_LEVELS - 1  # Actions, or candidates in a row.
MAX_CANDIDATE_VALUES = 2_000_000  # Candidates times their features, in a row.
MAX_DEPTH = 32
MAX_EPISODE_ROWS = 5_000_000
MAX_EPISODE_BYTES = 1 << 30
