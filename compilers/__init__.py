"""TVM in worker processes: back ends, verdicts and the oracle."""
