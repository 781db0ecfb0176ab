"""The launcher: starts and stops the processes of a job, as mpiexec does.

Start reading at ``job.py``. ``supervisor.py`` runs the ranks of one host, ``ssh_coordinator.py``
starts a job over ssh, and ``node_launcher.py`` is for a launcher on each host.
"""
