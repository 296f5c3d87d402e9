"""The side of the Relay back end that imports TVM.

It runs under the interpreter of TVM 0.19, which has no relay-gym and may be Python 3.9. Of our
code, it can import only other `worker` folders.
"""
