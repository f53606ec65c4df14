import runpy
import sys
from pathlib import Path

import stand_in

del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
with stand_in.installed():
    runpy.run_path(sys.argv[0], run_name="__main__")
