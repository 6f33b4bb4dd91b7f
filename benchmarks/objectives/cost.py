"""The CPU time of a suggestion with 10 parameters, and with nearly every trial on the front.

OMP_NUM_THREADS=1 python benchmarks/objectives/cost.py
"""

import itertools
import time

import numpy as np
from problems import dtlz2

from trialhead import tune

KEYS = [f"x{it}" for it in range(10)]

for count, trials in itertools.product((2, 3, 5), (100, 2000)):
    names, seconds = [f"f{it}" for it in range(count)], []
    searcher = tune.create_searcher("auto", metric=names, mode=["min"] * count, seed=0)
    searcher.set_search_properties(None, None, dict.fromkeys(KEYS, tune.uniform(0, 1)))
    for number, point in enumerate(np.random.default_rng(0).random((trials, len(KEYS)))):
        config = dict(zip(KEYS, point, strict=True))
        if number < trials - 30:
            searcher.replay_suggestion("trial", config)
        else:
            start = time.thread_time()
            config = searcher.suggest("trial")
            seconds.append(time.thread_time() - start)
        row = np.array([list(config.values())])
        losses = np.ravel(dtlz2(row[:, : count - 1], 0.1 * (row[:, count - 1 :] - 0.3)))
        searcher.on_trial_complete("trial", dict(zip(names, losses, strict=True)))
    # The first fits every objective's model at once, as only the first after a restore does.
    first, median, most = (1000 * it for it in (seconds[0], np.median(seconds[1:]), max(seconds[1:])))
    print(
        f"{count} objectives, {trials:>6,} trials: median {median:.0f} ms, most {most:.0f}, first {first:.0f}"
    )
