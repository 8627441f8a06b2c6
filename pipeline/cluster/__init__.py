"""The only home of Ray: a group of training workers, tasks for evaluation, and jobs."""
