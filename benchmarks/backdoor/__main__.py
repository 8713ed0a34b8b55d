"""Run backdoor studies, and write their tables and pictures into the docs."""

import argparse
import time
import warnings

from benchmarks.backdoor import linear, mnist, nonlinear, paper_schedule, pitfall, xray
from benchmarks.study import threads
from pyro_causalnf import CausalWarning

STUDIES = {
    "paper": paper_schedule.run,
    "linear": linear.run,
    "small": linear.run_small,
    "nonlinear": nonlinear.run,
    "pitfall": pitfall.run,
    "mnist": mnist.run,
    "xray": xray.run,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    # The baselines are meant to collapse.
    warnings.simplefilter("ignore", CausalWarning)
    for study in parser.parse_args().studies:
        start = time.process_time()
        with threads(1):
            STUDIES[study]()
        print(f"{study}: {time.process_time() - start:.0f} CPU s", flush=True)
