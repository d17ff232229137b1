"""The program that limited.py runs. It imports nothing of the package, and so starts quickly."""

import json
import runpy
import signal
import sys
from contextlib import suppress

if sys.platform == "win32":  # the parent sets the limits

    def limit_memory(n_bytes: int) -> None: ...
    def limit_time(seconds: float) -> None: ...

else:
    import resource

    def limit_memory(n_bytes: int) -> None:
        with suppress(ValueError, OSError):  # already lower, or not on this system
            resource.setrlimit(resource.RLIMIT_AS, (n_bytes, n_bytes))

    def limit_time(seconds: float) -> None:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly if the parent has gone
        signal.signal(signal.SIGPROF, signal.SIG_DFL)  # it ends the process, even inside C code
        signal.setitimer(signal.ITIMER_PROF, seconds)


def serve(script: str, memory: str) -> None:
    answer = runpy.run_path(script)["answer"]
    limit_memory(int(memory))
    limit_time(0)
    print(flush=True)
    for line in sys.stdin.buffer:
        arguments, seconds = json.loads(line)
        limit_time(seconds)
        result = answer(**arguments)
        limit_time(0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
