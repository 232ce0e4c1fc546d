"""Many runs, and many machines: sweeps, cost estimates, MPI and Slurm."""
