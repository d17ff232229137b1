import shutil
import subprocess
import sys
from pathlib import Path

import harness_backends.numba

PROGRAM = """
from pathlib import Path
from jit import _compile, compile_for

def answer():
    return 42

def start():
    _compile.cache_clear()
    compiled = compile_for(answer)
    return compiled(), len(compiled.stats.cache_hits), compiled.stats.cache_path

*first, folder = start()
assert first == [42, 0]
for pattern, kept in [("*.nbi", 0), ("*.nbc", 100)]:
    (file,) = Path(folder).glob(pattern)
    file.write_bytes(file.read_bytes()[:kept])
    assert [start()[:2], start()[:2]] == [(42, 0), (42, 1)]
"""


def test_a_cache_file_that_was_cut_short_is_replaced(tmp_path):
    shutil.copy(Path(harness_backends.numba.__file__).with_name("jit.py"), tmp_path)
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
