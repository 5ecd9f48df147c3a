#!/bin/bash
# A launcher holds the cache lock and runs a step that takes the same lock.
exec 9> dataset-cache.lock
flock 9
echo "preparing the dataset"
flock dataset-cache.lock touch prepared  # guilty
