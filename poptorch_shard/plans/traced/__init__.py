"""Finding a plan by rehearsing a model, and comparing its sharded form with the dense one."""
