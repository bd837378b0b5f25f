"""Commands built on train.py. Run each as `python -m experiments.NAME`."""
