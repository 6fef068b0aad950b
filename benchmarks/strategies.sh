#!/usr/bin/env bash
# The seven strategies of "Improving Robustness and Efficiency in Active Learning with Contrastive
# Loss", from scratch at its size, beside its tables. It needs a GPU; scal_comparison.py does not.
# Run it again to resume. STRATEGIES="featuresim random" runs only those.
#   strategies.sh OUT [OPTION...]    add --shift CIFAR-10-C/ for the figures under shift
set -euo pipefail
out=$1
shift

for strategy in ${STRATEGIES:-featuresim fre random entropy coreset learning-loss bald}; do
  tau-probe scal torchvision://cifar10/train --test torchvision://cifar10/test \
    --ood torchvision://svhn/test --recipe scal-cifar10 --oracle --shift none "$@" \
    --strategy "$strategy" --out "$out/$strategy" >/dev/null
done
tau-probe compare "$out" --report "$out/report.html"
python "$(dirname "$0")/scal_tables.py" "$out"
