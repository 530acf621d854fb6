#!/bin/sh
# Writes the examples in this folder, or in the folder given, with `trainer manifest`.
set -eu
cd "${1:-$(dirname "$0")}"

manifest() {
    "${PYTHON:-python}" -m trainer manifest --name=fashion --workers=2 --ps=1 --evaluator \
        --train_dir=runs/fashion --gin_file=fashion_mlp.gin "$@"
}
data=/usr/share/datasets/fashion-mnist

# The claim named fashion-mnist holds the data set's four files.
for format in kubernetes tfjob; do
    manifest --format=$format --image=registry.example.com/trainer:1 --tensorboard \
        --volume=fashion-mnist:/data:ro --gin.DATA_DIR=/data \
        --resources=worker:cpu=4,memory=4Gi,disk=10Gi --resources=evaluator:cpu=1,memory=2Gi >$format.yaml
done
manifest --format=compose --tensorboard --volume=$data:/data:ro --gin.DATA_DIR=/data >compose.yaml
manifest --format=slurm --resources=worker:cpu=1,memory=4Gi --gin.DATA_DIR=$data >slurm.sbatch
