"""Fit a Tucker model on workers that are Slurm or PBS jobs, through dask-jobqueue.

    python batch_jobs.py slurm data.zarr model.zarr --rank 20 --jobs 16 --interface ib0

Run it where jobs can be submitted, and run it again to carry on after any failure.
Checked: with Slurm, run on a one-node cluster. With PBS, not run; only the job script is checked.
"""

import argparse

import dtensor as dt
from dtensor import clusters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", choices=["slurm", "pbs"])
    parser.add_argument("data")
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--interface", required=True, help="the cluster's own network, such as ib0")
    parser.add_argument("--queue")
    arguments = parser.parse_args()

    # Workers retire a few minutes before their walltime, and new jobs take their place.
    # Any other keyword of SLURMCluster or PBSCluster can be added here.
    with clusters.batch(
        arguments.system,
        workers=arguments.jobs,
        threads=1,
        memory="2GB",
        walltime="01:00:00",
        queue=arguments.queue,
        interface=arguments.interface,
        log_directory="worker-logs",
    ) as client:
        print("Dashboard:", client.dashboard_link, flush=True)
        model = dt.tucker(
            arguments.data, arguments.rank, checkpoint=f"{arguments.model}.checkpoint"
        )
        model.save(arguments.model)
    print(model, model.report)


if __name__ == "__main__":
    main()
