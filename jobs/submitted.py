"""What `policyloop submit` starts on the cluster."""

import json
from pathlib import Path

from jobs.output import exit_status, one_message
from pipeline import driver
from pipeline.cluster.submit import RESULT, ordered_config

if __name__ == "__main__":
    with one_message():
        result = driver.run(ordered_config(Path(__file__).parent))
    print(RESULT + json.dumps(result, allow_nan=False))
    raise SystemExit(exit_status(result))
