#!/bin/bash
# The producer of a named pipe is skipped, so the consumer blocks opening it.
mkfifo shards.fifo
[ -f input.tar ] && tar -xOf input.tar > shards.fifo &
echo "sorting shards"
sort shards.fifo > sorted.txt  # guilty
echo done
