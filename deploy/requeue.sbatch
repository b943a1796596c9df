#!/bin/bash
# A fit on one node that outlasts the walltime: it saves, requeues itself and carries on.
#
#     sbatch requeue.sbatch tucker data.zarr --rank 20 -o model.zarr --checkpoint fit.checkpoint
#
# The arguments are those of the dtensor command. Nothing listens on the network.
# Checked: run on a one-node Slurm, through a requeue.
#SBATCH --job-name=dtensor
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

if [[ " $* " != *" --checkpoint"[\ =]* ]]; then
    echo "Give --checkpoint, or every job would start from nothing." >&2
    exit 2
fi

dtensor "$@" &
fit=$!

# USR1 is the warning that time is nearly up. scancel sends TERM, which does not requeue.
late=false
trap 'late=true; kill -TERM $fit' USR1
wait $fit
status=$?
if $late; then
    wait $fit # the signal ended the first wait
    status=$?
    if ((status == 143)); then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
