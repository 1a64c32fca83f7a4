"""The pool on Linux: a fork server, and packet sockets that the workers share.

 main process                                                        each worker
 LinuxPool ---- a private queue for each, an urgent queue, a common queue ----> run_worker
           <--- replies -------------------------------------------------------     ^
               ^                                                                    |
               +-- Exited --------------------------+                               |
 ForkServerHandle -- StartWorkers, StopWorkers --> fork server -- forks, reaps and kills

`packets` sends whole messages over the sockets. `fork_safety` decides whether a spawned fork server may fork.
"""
