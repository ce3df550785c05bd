"""Plans, budgets, schedules and resumes the runs of a batch, locally or on a Dask cluster."""
