"""Fit the NHEFS study, and print what quitting smoking does to weight: on average, and for a few people.

The data were collected by the US NCHS and NIA, cleaned for Hernán and Robins, and are shipped by `causaldata`.
"""

import argparse

import pandas as pd
from causaldata import nhefs_complete

import pyro_causalnf as cnf

CONFOUNDERS = ["sex", "race", "age", "education", "smokeintensity", "smokeyrs", "exercise", "active", "wt71"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", help="a local copy of NHEFS, instead of the packaged one")
path = parser.parse_args().csv
people = nhefs_complete.load_pandas().data if path is None else pd.read_csv(path)

graph = [(cause, effect) for cause in CONFOUNDERS for effect in ("qsmk", "wt82_71")] + [("qsmk", "wt82_71")]
scm = cnf.fit(people, graph)
print(scm, end="\n\n")

print("Quitting smoking (qsmk) and the change in weight from 1971 to 1982 (wt82_71), in kg:")
print(scm.effect(people, "wt82_71", do={"qsmk": 1}, versus={"qsmk": 0}, seed=0), end="\n\n")

few = people.dropna(subset="wt82_71").groupby("qsmk").head(3)
otherwise = scm.counterfactual(few, do={"qsmk": 1 - few["qsmk"]}, seed=0)
print("Six people, and their change in weight had they chosen otherwise:")
print(few[["age", "wt71", "qsmk", "wt82_71"]].assign(otherwise=otherwise["wt82_71"]).astype(float).round(1))
