import os
import subprocess
import sys

CODE = "import asyncio, time; t = time.perf_counter(); import keyedlock; print(time.perf_counter() - t)"


def test_import(compare, tmp_path):
    # With bytecode, as after `pip install`.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}

    def milliseconds():
        return 1000 * float(subprocess.check_output([sys.executable, "-c", CODE], env=env))

    milliseconds()
    figures = compare.run(rounds=15, ours=milliseconds)
    compare.figure("`import keyedlock` after `import asyncio`", figures["ours"], unit="ms", at_most=20)
