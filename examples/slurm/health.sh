#!/bin/sh
# Drains this node if `runner health` proves it bad, with that line as the reason. In slurm.conf:
#
#   Prolog=/etc/slurm/health.sh
#   HealthCheckProgram=/etc/slurm/health.sh
#   HealthCheckInterval=3600
#   HealthCheckNodeState=IDLE
#   BatchStartTimeout=60
#
# Slurm gives a prolog no PATH, so both programs are named in full.
# A health check does not get SLURM_CONF either: export it here if slurm.conf is not in its usual place.
runner=/opt/runner/bin/runner
scontrol=/usr/bin/scontrol
suite=health
log=/var/log/runner-health.log

# No target is named, as Slurm runs this on nodes without accelerators too. Those log a WARNING, and are not drained.
# Where every node has accelerators, add --target 'accelerator:*' to drain one whose cards have vanished.
line=$("$runner" health "$suite" --convention slurm)
printf '%s %s\n' "$(/bin/date +%FT%T)" "${line:-UNKNOWN runner does not start}" >>"$log"

# The exit code is not enough: Python gives 1 for a damaged installation too, and the shell 127 for a missing one.
case $line in
  CRITICAL*) ;;
  *) exit 0 ;;
esac

# Slurm ignores a health check's exit code, and would call a prolog's only "Prolog error".
"$scontrol" update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="$line"
exit 1  # as a prolog, this puts the job back in the queue
