"""The side of coverage that runs in a worker, under any build of TVM."""
