"""What a run needs around the method: flags, downloads, data set layouts, result files, progress."""
