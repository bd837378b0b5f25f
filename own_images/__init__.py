"""All that only `train.py --save` and predict.py need: no part of the paper's method."""
