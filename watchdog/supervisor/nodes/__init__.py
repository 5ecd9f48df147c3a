"""`watch --head`: one watchdog on each node of a job, and one verdict, which is the head's."""
