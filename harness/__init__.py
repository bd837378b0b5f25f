"""Around a run of episodes: flags, data sets, result files, workers and speed. It holds no training."""
