"""Running batch jobs: the runner, and a supervisor for each job."""
