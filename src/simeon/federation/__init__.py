"""The task-neutral core: Task, Client, Coordinator, the round driver, the record and the checkpoint."""
