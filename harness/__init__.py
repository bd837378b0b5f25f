"""What surrounds the method: flags, data sets, the episode runner, precision, result and adapter files."""
