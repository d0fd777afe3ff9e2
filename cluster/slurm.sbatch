#!/usr/bin/env bash
# Runs distcl on a Slurm job's nodes. Submit it from an environment that has distcl, on a disk that they share:
#
#     sbatch --nodes=2 --gpus-per-node=4 cluster/slurm.sbatch run evocl-fashion --out runs/fashion
#     sbatch --nodes=4 cluster/slurm.sbatch sweep 'compare/*' seed=0,1,2 --out runs/all
#
# Shortly before its time limit, the job saves its work and queues itself again. A requeued job resumes.
#
#SBATCH --job-name=distcl
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -uo pipefail

arguments=("$@")
[[ ${1:-} =~ ^(run|sweep|update|resume)$ ]] || arguments=(run "$@")
out=
for position in "${!arguments[@]}"; do
  case ${arguments[position]} in
    --out) out=${arguments[position + 1]:-} ;;
    --out=*) out=${arguments[position]#--out=} ;;
  esac
done
if [[ -z $out && ${arguments[0]} != resume ]]; then
  out=runs/slurm-$SLURM_JOB_ID
  arguments+=(--out "$out")
fi

driver='' stopped_by=''
stop() {
  stopped_by=$1
  kill -TERM "$driver" 2>/dev/null
}
trap 'stop time' USR1
trap 'stop slurm' TERM

drive() {
  distcl "$@" --address slurm &
  driver=$!
  while wait "$driver"; status=$?; kill -0 "$driver" 2>/dev/null; do :; done  # a signal ends `wait` early
}

has_begun() {
  python -P -c 'import sys; from distcl.store.folder import Folder
sys.exit(not any(map(Folder(sys.argv[1]).has, ["config.yaml", "sweep.json"])))' "$out"
}

if [[ -n $out && ${SLURM_RESTART_COUNT:-0} -gt 0 ]] && has_begun; then
  drive resume "$out" --trust-code  # the code is that of this job's own command
else
  drive "${arguments[@]}"
fi
if [[ $stopped_by == time && $status -ne 0 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
