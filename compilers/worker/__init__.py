"""The code that runs inside a worker process. Nothing else may import TVM."""
