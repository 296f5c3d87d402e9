"""The side of the Relax back end that imports TVM."""
