"""Runs the job for `watch` and `sidecar-capture`, and passes on its output, signals and status. Standard library only.

The *wrapper* is the process that the user started, and the job's parent. The *copier* moves the job's output, and
hands a copy to a *listener*: the monitor, or the folder of `sidecar-capture`. Each replaces the other if it is killed.
"""
