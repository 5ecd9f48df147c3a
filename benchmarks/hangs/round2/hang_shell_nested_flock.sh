#!/bin/bash
# A script holds a lock file and then runs a step that takes the same lock.
exec 9> deploy.lock
flock 9
echo "publishing checkpoint"
flock deploy.lock touch published  # guilty
echo done
