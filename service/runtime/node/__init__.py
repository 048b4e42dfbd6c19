"""What a worker runs on its node: the supervisor, and the job's command under it.

It may use the runtime's interface and the coordinator's messages, and no Ray.
"""
