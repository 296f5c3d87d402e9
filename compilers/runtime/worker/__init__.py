"""What runs in every worker, under any TVM's interpreter: Python 3.9 and NumPy suffice."""
