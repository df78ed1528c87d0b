"""The back end whose replicas are threads of one process."""
