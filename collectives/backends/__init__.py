"""Back ends move data. Argument checks and gradients live above them.

transfer.py, channel.py   what one collective moves, and the interface that every back end has
simulator/, shm/          between threads, and between the processes of one host
distributed.py, nccl.py   over gloo and NCCL; `companion.py` is gloo beside a group that has only NCCL
ipu.py                    as PopART ops
connect.py                chooses among them for each group of processes
joining.py, meeting.py    start torch.distributed, and agree on values through its store
gpus.py, cores.py         which GPU a replica takes, and which cores it may use
departures.py             how a pool's replicas learn that a peer has left
"""
