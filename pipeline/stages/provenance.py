"""Which episodes a model has seen. It is stored with the model, so that no later run judges it on them."""

import os
from hashlib import sha256
from typing import Any

from pipeline.config import Config
from pipeline.data.files import log_files


def provenance(config: Config) -> dict[str, Any]:
    logs = config.logs
    key = logs.episode or logs.id
    split_by = [key, logs.derive.get(key)] if key else [logs.state, logs.images, logs.action, logs.reward, logs.derive]
    files = [mark for file in log_files(logs) for mark in (file.url, f"{file.name} {file.size}")]
    hashed = [sha256(os.fsencode(mark)).hexdigest()[:16] for mark in files]
    return {"holdout": config.holdout, "split_by": split_by, "log_files": hashed}
