import os

if preload := os.environ.get("RANKTRACE_PRELOAD"):
    with open(preload) as file:
        exec(compile(file.read(), preload, "exec"), {})
