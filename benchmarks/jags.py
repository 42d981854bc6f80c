"""Run a problem in JAGS, through R."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_SCRIPT = """suppressMessages(library(rjags)); job <- jsonlite::fromJSON(file("stdin"))
seeds <- lapply(1:4, function(i) list(.RNG.name = "base::Mersenne-Twister", .RNG.seed = i))
m <- jags.model(textConnection(job$code), job$data, seeds, n.chains = 4, quiet = TRUE)
update(m, 1000, progress.bar = "none")
cpu <- system.time(s <- jags.samples(m, job$watch, job$sweeps, progress.bar = "none"))[[1]]
for (name in names(s)) writeBin(as.vector(s[[name]]), file.path(job$folder, name))
cat(cpu)"""


def sample(code, data, watch, sweeps):
    """The CPU seconds of sampling four chains, and the draws as (chain, draw, element)."""
    with tempfile.TemporaryDirectory() as folder:
        data = {name: np.asarray(value).tolist() for name, value in data.items()}
        job = {
            "code": f"model {{ {code} }}",
            "data": data,
            "watch": watch,
            "sweeps": sweeps,
            "folder": folder,
        }
        done = subprocess.run(
            ["Rscript", "-e", _SCRIPT],
            input=json.dumps(job),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        draws = [np.fromfile(Path(folder, name)).reshape(4, sweeps, -1) for name in watch]
    return float(done.stdout), np.concatenate(draws, axis=2)
