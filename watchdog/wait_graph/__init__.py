"""Who waits for whom, across the threads, processes and peers of a job. Nothing here touches the machine."""
