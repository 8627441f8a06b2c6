"""The process that an embedded Spark forks its Python workers from. It is run as a file of its own.

Spark puts its archives first on the path, and each task then reads their tables of contents again, which
takes longer than a small task does. The same PySpark is installed, so they can go.
"""

import gc
import sys
from importlib import import_module

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if not entry.endswith((".zip", ".jar"))]
    sys.path_importer_cache.clear()
    for library in ("pandas", "pyarrow.compute", "pyarrow.parquet", "fsspec"):  # Once, and not in each worker.
        import_module(library)
    daemon = import_module("pyspark.daemon")
    gc.freeze()  # A worker collects its garbage after every task.
    daemon.manager()
