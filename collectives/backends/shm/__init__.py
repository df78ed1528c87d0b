"""The back end for CPU processes on one Linux host."""
