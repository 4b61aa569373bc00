#!/bin/bash
# Runs an instep command until it has finished, through pre-emptions and time limits:
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --time 4:00:00 \
#       examples/slurm.sbatch sft --model MODEL --data chats.jsonl --out /shared/runs/sft
#
#SBATCH --job-name=instep
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, the tasks are told to save. A pre-emption tells them with SIGTERM.
#SBATCH --signal=USR1@300

# --wait ends the step if a task has gone and the others stay. Unlike --kill-on-bad-exit, it keeps their status.
srun --wait=120 instep "$@"
status=$?

# 75: saved and stopped. 138 and 143: a signal came while Python was still starting.
# scancel ends this script too, so a cancelled job saves and stays cancelled.
if [[ $status =~ ^(75|138|143)$ ]] && ((${SLURM_RESTART_COUNT:-0} < 100)); then
    echo "Requeueing job $SLURM_JOB_ID, which will resume."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
