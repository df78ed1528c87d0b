"""Starting replicas, as threads or as local processes."""
