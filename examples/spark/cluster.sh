#!/usr/bin/env bash
# Runs a Spark standalone cluster inside a gang, and one application on it:
#
#   SPARK_SECRET=$(openssl rand -hex 16) heddle run --gang --tasks 2 --cpus 2 --memory 4G --gpus 1 -- \
#       examples/spark/cluster.sh examples/spark/count.py
#
# Each member is a worker, and the first is also the master and the driver. Every node needs Java,
# this folder, and the Python that has PySpark.
set -euo pipefail
: "${SPARK_SECRET:?set it, or any user who reaches these ports could run code as you}"

here=$(cd "$(dirname "$0")" && pwd)
PYSPARK_PYTHON=$(command -v python3)
SPARK_HOME=$(python3 -c 'import pyspark; print(pyspark.__path__[0])')
SPARK_CONF_DIR=$(mktemp -d)
SPARK_LOCAL_HOSTNAME=$(cut -d, -f$((NODE_RANK + 1)) <<<"$HEDDLE_NODE_LIST")
export PYSPARK_PYTHON SPARK_HOME SPARK_CONF_DIR SPARK_LOCAL_HOSTNAME
trap 'rm -rf "$SPARK_CONF_DIR"' EXIT

read -r cpus memory gpus < <(python3 -c '
import json, os
own = json.loads(os.environ["HEDDLE_RESOURCES"])
print(max(1, int(own["cpus"])), own["memory_mib"] or 4096, len(own["gpu"]["addresses"]))')
# The rest is for the other Java processes, and for Python.
executor_memory=$((memory / 3))m
master=spark://$MASTER_ADDR:$MASTER_PORT

# In a file, since anybody can read a process's arguments.
conf=$SPARK_CONF_DIR/spark-defaults.conf
cat >"$conf" <<END
spark.authenticate true
spark.authenticate.secret $SPARK_SECRET
spark.master.rest.enabled false
spark.ui.enabled false
spark.ui.killEnabled false
spark.worker.timeout 30
spark.executor.memory $executor_memory
spark.cores.max $((cpus * WORLD_SIZE))
spark.scheduler.minRegisteredResourcesRatio 1
spark.scheduler.maxRegisteredResourcesWaitingTime 5m
END
if [ "$gpus" -gt 0 ]; then
    cat >>"$conf" <<END
spark.worker.resource.gpu.amount $gpus
spark.worker.resource.gpu.discoveryScript $here/gpus.py
spark.executor.resource.gpu.amount $gpus
spark.task.resource.gpu.amount 1
END
fi

daemon() { "$SPARK_HOME/bin/spark-class" "org.apache.spark.deploy.$1" --webui-port 0 "${@:2}" >&2 & }
master_is_up() { (exec 3<>"/dev/tcp/$MASTER_ADDR/$MASTER_PORT") 2>/dev/null; }

if [ "$RANK" = 0 ]; then
    daemon master.Master --host "$MASTER_ADDR" --port "$MASTER_PORT"
fi
until master_is_up; do
    [ "$SECONDS" -lt 300 ] || { echo "Spark's master did not start" >&2; exit 1; }
    sleep 0.5
done
daemon worker.Worker --cores "$cpus" --memory "$executor_memory" --work-dir "$SPARK_CONF_DIR/work" "$master"

# Heddle ends whatever is left of a task when this script exits.
if [ "$RANK" = 0 ]; then
    "$SPARK_HOME/bin/spark-submit" --master "$master" "$@"
else
    while master_is_up; do
        [ -n "$(jobs -r)" ] || { echo "Spark's worker has died" >&2; exit 1; }
        sleep 2
    done
fi
