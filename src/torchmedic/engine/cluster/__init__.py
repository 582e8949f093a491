"""Tasks of a command, run on the hosts of a Dask cluster."""
