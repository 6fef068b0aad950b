#!/usr/bin/env bash
# The seven strategies of "Improving Robustness and Efficiency in Active Learning with Contrastive
# Loss", beside its tables. Run it again to resume. STRATEGIES="featuresim random" runs only those.
#   strategies.sh DATA OUT                 a long-tailed pool from DATA/cifar, at a size for a CPU
#   strategies.sh paper OUT [OPTION...]    the paper's size, for a GPU; add --shift CIFAR-10-C/
set -euo pipefail
data=$1 out=$2
shift 2

if [[ $data == paper ]]; then
  task=(torchvision://cifar10/train --test torchvision://cifar10/test --ood torchvision://svhn/test
    --recipe scal-cifar10)
else
  task=("$data/cifar/pool" --test "$data/cifar/test" --ood "$data/cifar/ood/svhn" --recipe scal-small
    --rounds 3 --budget 150 --epochs 15 --set imbalance=10 --set withhold=0 --set bald_passes=10)
fi

for strategy in ${STRATEGIES:-featuresim fre random entropy coreset learning-loss bald}; do
  tau-probe scal "${task[@]}" --oracle --shift none "$@" --strategy "$strategy" \
    --out "$out/$strategy" >/dev/null
done
tau-probe compare "$out" --report "$out/report.html"
python "$(dirname "$0")/scal_tables.py" "$out"
