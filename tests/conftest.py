import os
import tempfile

os.environ["UNSPOOL_VERIFY"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="unspool-tests-")
os.environ["UNSPOOL_CACHE_DIR"] = _cache.name
