#!/usr/bin/env bash
# Runs each Compose service's --smoke. It fails if Compose names no service, or a job leaves the caller no report.
set -euo pipefail

services=$(docker compose --profile jobs config --services)
if [ -z "$services" ]; then
    echo "docker compose config names no service." >&2
    exit 1
fi
for job in $services; do
    out="runs/$job/smoke-$$-$RANDOM"
    docker compose run --rm "$job" --smoke --out "$out"
    test -O "$out/report.json"
done
