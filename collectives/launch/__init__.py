"""Starting replicas, as threads or as local processes.

pool.py, job.py            what the user calls, and what a replica is asked to do
threads.py, copying.py     simulated replicas, and their own copies of the caller's definitions
processes.py               the caller's side of replica processes
supervisor.py, worker.py   the process that forks them, and one of them
affinity.py, pickling.py   which cores each gets, and how jobs and results travel
"""
